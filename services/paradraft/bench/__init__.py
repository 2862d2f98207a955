"""Measuring OpenAI endpoints against one another."""
