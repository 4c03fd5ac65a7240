"""Normalizes unambiguous variations of spelling in settings and policy files."""

import re
from collections.abc import Callable, Sequence
from typing import Any

Location = Sequence[str | int]

_URL = re.compile(r"(?:https?|wss?)://([^/?#@]+)/?", re.IGNORECASE)
_HOSTS = ("domain", "wildcard_domain", "exact_host", "host", "ip")
_KEYWORDS = ("version", "default_action", "protocol", "tls_interception")
_VERBATIM = ("value_prefix",)  # `Bearer ` ends in a space.
_HAS_NAMES_AS_KEYS = ("headers",)


class RepeatedKeyError(ValueError):
    def __init__(self, location: Location) -> None:
        super().__init__("it is given twice")
        self.location = location


def key(text: str) -> str:
    return re.sub(r"[-\s]+", "_", text.strip().lower())


def without_scheme(text: str) -> str:
    """Reduce a URL to its host and port. A URL with a path is returned unchanged."""
    return match[1] if (match := _URL.fullmatch(text)) else text


def stripped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(stripped, value))
    if isinstance(value, dict):
        return {name: stripped(each) for name, each in value.items()}
    return value.strip() if isinstance(value, str) else value


def policy(value: Any, at: Location = ()) -> Any:
    """Normalize a policy, or the part of one at the location `at`."""
    field = at[-1] if at else None
    if isinstance(value, list):
        return [policy(each, [*at, index]) for index, each in enumerate(value)]
    if isinstance(value, dict):
        normalize_key: Callable[[str], str] = str.strip if field in _HAS_NAMES_AS_KEYS else key
        normalized = {}
        for name, each in value.items():
            if normalize_key(name) in normalized:
                raise RepeatedKeyError([*at, name])
            normalized[normalize_key(name)] = policy(each, [*at, normalize_key(name)])
        return normalized
    if not isinstance(value, str) or field in _VERBATIM:
        return value
    text = value.strip()
    if field in _HOSTS:
        return without_scheme(text)
    return text.lower() if field in _KEYWORDS else text
