"""Builds template recipes from Dockerfiles and images."""
