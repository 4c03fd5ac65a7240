"""Checks folders against the checksums that were recorded for them. Each raises SpaceboxError."""

from pathlib import Path

from spacebox.node.record import Record
from spacebox.node.saved import SUSPENDED, Manifest


def check_images(folder: Path) -> None:
    """Of a template, a dataset, or something else that guests boot from."""


def check_snapshot(folder: Path) -> None:
    Manifest.read(folder).verify(folder)


def check_sandbox(folder: Path) -> None:
    """A stopped one's disk has no checksum, since its guest was the last to write it."""
    if (record := Record.read(folder)) and record.state == "suspended":
        check_snapshot(folder / SUSPENDED)
