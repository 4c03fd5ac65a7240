"""Marks a sandbox's directory while it is being created or deleted.

A directory with no `sandbox.json` is erased only if it has this mark. The mark is outside it,
since a create replaces the whole directory.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FOLDER = "unfinished"


@contextmanager
def marked(place: Path) -> Iterator[None]:
    """The mark stays if the body fails or is cut off."""
    # On a full disk we do without it: the database has the operation, and runs it again.
    with suppress(OSError):
        _mark(place).parent.mkdir(mode=0o700, exist_ok=True)
        _mark(place).touch()
    yield
    unmark(place)


def is_marked(place: Path) -> bool:
    return _mark(place).exists()


def unmark(place: Path) -> None:
    _mark(place).unlink(missing_ok=True)


def all_marked(sandboxes: Path) -> list[Path]:
    return [sandboxes / mark.name for mark in sandboxes.with_name(_FOLDER).glob("sbx_*")]


def _mark(place: Path) -> Path:
    return place.parent.with_name(_FOLDER) / place.name
