"""Accepts creates and other lifecycle requests, and applies lifetimes."""
