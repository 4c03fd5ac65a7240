"""Computes, caches and verifies the checksums of immutable files."""
