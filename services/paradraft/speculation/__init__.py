"""Where drafts come from, whichever engine verifies them."""
