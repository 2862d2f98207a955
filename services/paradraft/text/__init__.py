"""Between text and tokens, for the gateway, the Python API and training alike. No torch."""
