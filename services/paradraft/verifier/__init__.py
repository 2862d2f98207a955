"""The worker that runs the user's model."""
