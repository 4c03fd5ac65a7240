"""Snapshots, datasets and disk space on this host."""
