"""Keeps the host's disk from filling up, and keeps the server working when it does."""
