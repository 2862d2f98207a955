"""The worker that guesses blocks of tokens from the verifier's hidden states."""
