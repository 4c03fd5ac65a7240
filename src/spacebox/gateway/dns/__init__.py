"""Answers guests' DNS queries, and resolves allowed names."""
