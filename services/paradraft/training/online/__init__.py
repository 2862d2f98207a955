"""The trainer worker, which turns recorded requests into better drafters."""
