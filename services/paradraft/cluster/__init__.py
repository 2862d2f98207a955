"""Placing workers, as Ray actors or as child processes, and restarting them."""
