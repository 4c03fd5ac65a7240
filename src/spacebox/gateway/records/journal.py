"""A sandbox's journal of decisions: a fixed-size file that the gateway writes and the node reads.

    header | a ring of EVENTS events | up to CONTACTS contacts

Each entry is JSON in its own slot, so readers need no lock and a torn write damages one slot.
"""

import json
import os
import posixpath
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from spacebox.model.network.policy import is_path_prefix
from spacebox.model.network.traffic import Contact, Contacts, EgressEvent

T = TypeVar("T")

EVENTS = 4096
CONTACTS = 2048
_SLOT = 1024
FILE_BYTES = (1 + EVENTS + CONTACTS) * _SLOT

# The last event's sequence, the number of contacts, and whether any contact was left out.
_HEADER = struct.Struct("<QI?")
_MAX_PATH = 200
_MAX_METHODS = 8
_EVENT, _CONTACT = TypeAdapter(EgressEvent), TypeAdapter(Contact)
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Journal:
    def __init__(self, fd: int, totals: Counter[str] | None = None) -> None:
        """`totals` counts decisions by verdict and protocol, and may be shared by journals."""
        self._fd = fd
        self._totals = Counter() if totals is None else totals
        self._sequence, self._count, self._incomplete = _header(fd)
        slots = _read(fd, _CONTACT, 1 + EVENTS, self._count)
        self._contacts = {_key(contact): (index, contact) for index, contact in slots}

    def record(self, **fields: Any) -> None:
        """Append an EgressEvent with these fields."""
        event = EgressEvent(self._sequence + 1, time.time(), **fields)
        self._totals[f"{event.verdict} {event.protocol}"] += 1
        if event.path and len(event.path) > _MAX_PATH:
            event = replace(event, path=f"{event.path[:_MAX_PATH]}*")
        self._write(1 + event.sequence % EVENTS, vars(event))
        self._sequence += 1
        if event.protocol != "dns" or event.verdict == "denied":
            self._record_contact(event)
        os.pwrite(self._fd, _HEADER.pack(self._sequence, self._count, self._incomplete), 0)

    def _record_contact(self, event: EgressEvent) -> None:
        index, known = self._contacts.get(_key(event), (self._count, None))
        limit = CONTACTS if event.verdict == "allowed" else CONTACTS // 2
        if known is None and self._count >= limit:
            self._incomplete = True
        elif (contact := _widened(known, event)) is not known:
            self._write(1 + EVENTS + index, vars(contact))
            self._contacts[_key(event)] = index, contact
            self._count = max(self._count, index + 1)

    def _write(self, slot: int, fields: dict[str, Any]) -> None:
        text = _encode(fields)
        for name in ("message", "credentials", "path", "path_prefix"):
            if len(text) > _SLOT and name in fields:
                fields = fields | {name: () if name == "credentials" else None}
                text = _encode(fields)
        os.pwrite(self._fd, text.encode().ljust(_SLOT)[:_SLOT], slot * _SLOT)


def read_events(fd: int, after: int, limit: int) -> list[EgressEvent]:
    last = _header(fd)[0]
    found = []
    for sequence in range(max(after, last - EVENTS) + 1, last + 1):
        events = _read(fd, _EVENT, 1 + sequence % EVENTS, 1)
        found += [event for _, event in events if event.sequence == sequence]
        if len(found) >= limit:
            break
    return found


def read_contacts(fd: int) -> Contacts:
    _, count, incomplete = _header(fd)
    return Contacts([each for _, each in _read(fd, _CONTACT, 1 + EVENTS, count)], not incomplete)


def _header(fd: int) -> tuple[int, int, bool]:
    data = os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    sequence, count, incomplete = _HEADER.unpack(data)
    return sequence, min(count, CONTACTS), incomplete


def _read(fd: int, kind: TypeAdapter[T], first: int, count: int) -> Iterator[tuple[int, T]]:
    for index in range(count):
        with suppress(ValidationError):
            yield index, kind.validate_json(os.pread(fd, _SLOT, (first + index) * _SLOT))


def _key(each: EgressEvent | Contact) -> tuple[object, ...]:
    return each.verdict, each.protocol, each.host, each.port, each.reason


def _widened(known: Contact | None, event: EgressEvent) -> Contact:
    """Return the narrowest contact that covers both: `known` itself, if it already does."""
    method = event.method if event.path else None
    if known is None:
        return Contact(
            verdict=event.verdict,
            protocol=event.protocol,
            host=event.host,
            port=event.port,
            reason=event.reason,
            methods=(method,) if method else None,
            path_prefix=_as_prefix(event.path or "/"),
            message=event.message,
        )
    methods, prefix = known.methods, known.path_prefix
    if methods and method not in methods:
        fits = len(methods) < _MAX_METHODS
        methods = tuple(sorted((*methods, method))) if method and fits else None
    if prefix and not f"{event.path}/".startswith(f"{prefix}/"):
        prefix = _as_prefix(posixpath.commonpath([prefix, _as_prefix(event.path or "/") or "/"]))
    if (methods, prefix) == (known.methods, known.path_prefix):
        return known
    return replace(known, methods=methods, path_prefix=prefix)


def _as_prefix(path: str) -> str | None:
    """Return the longest prefix of the path that is valid in a policy."""
    while path and (path.endswith("/") or not is_path_prefix(path)):
        path = path.rpartition("/")[0]
    return path or None
