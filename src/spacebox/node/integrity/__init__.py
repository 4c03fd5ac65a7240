"""Keeps damaged files from sandboxes, and finds them for `doctor`, `setup` and backups."""
