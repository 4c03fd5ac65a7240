"""Runs commands and code in sandboxes, and streams their output."""
