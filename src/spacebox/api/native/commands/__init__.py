"""Routes for commands and sessions, and their event streams."""
