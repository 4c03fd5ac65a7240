"""Runs commands and code in a sandbox."""
