"""The verifier's client of a drafter worker."""
