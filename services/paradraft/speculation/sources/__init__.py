"""Where drafts come from, one file each."""
