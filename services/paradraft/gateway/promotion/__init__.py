"""The gateway's part in `--learn`: it swaps learned drafters in, watches them, and reports."""
