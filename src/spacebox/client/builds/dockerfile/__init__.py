"""Translates a Dockerfile and its context into a recipe and the tars that it names."""

from spacebox.client.builds.dockerfile.tars import image_archive
from spacebox.client.builds.dockerfile.translation import Inspect, Translation, translate

__all__ = ["Inspect", "Translation", "image_archive", "translate"]
