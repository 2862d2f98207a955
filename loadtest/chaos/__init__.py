"""Load on a server whose workers are killed, frozen and given other drafters."""
