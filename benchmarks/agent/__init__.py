"""An agent's turns on a server: how fast they are written, and how soon the next begins."""
