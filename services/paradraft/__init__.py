"""An OpenAI-compatible LLM server, made faster by parallel speculative decoding."""

__version__ = "0.1.0"
