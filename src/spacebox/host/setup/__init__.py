"""Checks and prepares the host for serving."""
