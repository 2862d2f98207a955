"""An OpenAI-compatible LLM server, made faster by parallel speculative decoding."""
