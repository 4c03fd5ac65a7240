"""Finds the keys of a setting's table that a later one overrides."""

import json
from collections.abc import Callable, Iterable, Iterator

from pydantic import TypeAdapter

from spacebox.model.settings import Host


def overridden(name: str, value: object) -> list[str]:
    """`value` is as it was given, and has been found valid."""
    objects: list[list[str]] = []

    def noting(pairs: list[tuple[str, object]]) -> dict[str, object]:
        objects.append([key for key, _ in pairs])
        return dict(pairs)

    if isinstance(value, str):
        json.loads(value.strip(), object_pairs_hook=noting)
    elif isinstance(value, dict):
        objects.append(list(value))
    *inner, table = objects  # The outermost is the last to end.
    spell = TypeAdapter(Host).validate_python if name == "egress_hosts" else str.strip
    found = [*_twice(table, spell), *(key for keys in inner for key in _twice(keys, str))]
    return list(dict.fromkeys(found))


def _twice(keys: Iterable[str], spell: Callable[[str], str]) -> Iterator[str]:
    seen = set()
    for key in map(spell, keys):
        if key in seen:
            yield key
        seen.add(key)
