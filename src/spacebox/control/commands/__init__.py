"""Runs commands in sandboxes, and streams their output."""
