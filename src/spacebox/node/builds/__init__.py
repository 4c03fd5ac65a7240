"""Builds templates: each step in a guest, each image in a jail."""
