"""The OpenAI API: validation, chat templates and text streaming. Imports no torch."""
