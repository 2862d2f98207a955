"""The model's answers and hidden states, from prompts to batches."""
