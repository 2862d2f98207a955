"""Writes the grammar of a request's whole answer, for the verifier's llguidance."""
