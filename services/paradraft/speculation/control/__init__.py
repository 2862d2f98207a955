"""How long drafts should be, from measured costs. Plain numbers, no tensors."""
