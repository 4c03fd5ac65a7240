"""Snapshots, rollbacks and forks."""
