"""Reads what the gateway has recorded in a sandbox's directory."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from spacebox.gateway.records import journal
from spacebox.model.network.traffic import Contacts, EgressEvent

T = TypeVar("T")

JOURNAL = "egress"
_POLL_SECONDS = 0.1


async def events(directory: Path, after: int, limit: int, wait: float) -> list[EgressEvent]:
    deadline = time.monotonic() + wait
    while True:
        found: list[EgressEvent] = _read(
            directory, lambda fd: journal.read_events(fd, after, limit), []
        )
        if found or time.monotonic() >= deadline:
            return found
        await asyncio.sleep(_POLL_SECONDS)


def contacts(directory: Path) -> Contacts:
    return _read(directory, journal.read_contacts, Contacts([], complete=True))


def _read(directory: Path, read: Callable[[int], T], if_absent: T) -> T:
    try:
        with (directory / JOURNAL).open("rb", buffering=0) as file:
            return read(file.fileno())
    except FileNotFoundError:
        return if_absent
