"""Request bodies. A field is honoured or refused by name, never ignored."""
