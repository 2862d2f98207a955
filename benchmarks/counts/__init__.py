"""`make counts`: what a step asks of a GPU and of its host, counted and timed without a GPU."""
