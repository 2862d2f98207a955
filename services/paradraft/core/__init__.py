"""What every other package shares: requests, settings, errors, logs and the machine."""
