"""The embedded engine for dense Llama, Qwen2 and Qwen3 models."""
