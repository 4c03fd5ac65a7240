"""Keeping the host's disk from filling, and working on when it is full."""
