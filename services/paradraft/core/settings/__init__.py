"""Every setting, declared once. Flags, config files, variables and the Python API follow."""
