"""Pulls images from registries, and keeps them for the next sandbox or build."""
