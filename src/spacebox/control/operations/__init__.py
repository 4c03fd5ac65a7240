"""Runs accepted operations on a node, and records how they ended."""
