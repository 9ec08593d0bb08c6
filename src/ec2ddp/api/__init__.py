"""What the commands and Python programs share. docs/python-api.md says which of it is stable."""
