"""Where the workers would run and what they would hold, from configs alone."""
