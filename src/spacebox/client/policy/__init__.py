"""Builds network policies from files and short forms."""
