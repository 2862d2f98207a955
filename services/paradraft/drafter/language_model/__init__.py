"""A language model as the drafter: a small one of the same family, or the model's 4-bit copy."""
