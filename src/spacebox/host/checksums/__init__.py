"""Checksums of files that never change, and remembering which have been read."""
