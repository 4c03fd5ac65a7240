"""Volumes: their rows, who holds each, and their files."""
