"""The user's model: where its files are, and what they describe."""
