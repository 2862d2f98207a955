"""vLLM as the verifier: a plugin that runs in its workers, and an engine that drives it."""
