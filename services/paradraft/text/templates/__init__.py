"""Chat templates: what each can show, and how a whole conversation gets through it."""
