"""From settings to what runs: an engine, a worker, the Python API, or a plan of their memory."""
