"""Measuring OpenAI endpoints and drafters against one another."""
