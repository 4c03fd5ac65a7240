"""Finds the line of a value in TOML or JSON, whose parsers keep no positions.

Each place that spells it is changed in turn, and the right one is that which changes the result.
That takes a parse for each, so it is for error messages only.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

Location = Sequence[str | int]

_MOST_TRIES = 200
_ABSENT = object()


def line_of(text: str, parse: Callable[[str], Any], location: Location) -> int | None:
    """Failing that, the line of what holds it."""
    document = parse(text)
    for path, word in _landmarks(document, list(location)):
        before = repr(_at(document, path))
        for match in islice(re.finditer(re.escape(word), text), _MOST_TRIES):
            with suppress(ValueError):
                changed = _at(parse(f"{text[: match.end()]}_{text[match.end() :]}"), path)
                is_key = word == path[-1]
                if changed is _ABSENT if is_key else repr(changed) != before:
                    return text.count("\n", 0, match.start()) + 1
    return None


def _landmarks(document: Any, path: list[str | int]) -> Iterator[tuple[Location, str]]:
    """Words to look for, the nearest first, each with the path that it stands for."""
    while path:
        value = _at(document, path)
        if isinstance(path[-1], str) and value is not _ABSENT:
            yield path, path[-1]
        elif isinstance(value, str) and value:
            yield path, value
        elif isinstance(value, dict) and value:
            yield [*path, first := next(iter(value))], first
        path = path[:-1]


def _at(document: Any, path: Location) -> Any:
    for part in path:
        try:
            document = _ABSENT if isinstance(document, str) else document[part]
        except (LookupError, TypeError):
            return _ABSENT
    return document
