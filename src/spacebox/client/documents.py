"""Reads a JSON or TOML file that a user wrote."""

import json
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from spacebox.model.errors import InvalidRequestError
from spacebox.util.text import decode_normalized, syntax_problem


def read(path: Path, kind: str, field: str) -> dict[str, Any]:
    parse: Callable[[str], Any] = tomllib.loads
    text = ""
    try:
        # The added newline gives an error on the last line a line number too.
        text = decode_normalized(path.expanduser().read_bytes()) + "\n"
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            parse = partial(json.loads, object_pairs_hook=_reject_duplicate_keys)
        content = parse(text)
        json.dumps(content)  # Reject TOML's dates, which JSON lacks.
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}", field=field) from None
    except (ValueError, TypeError, RecursionError) as error:
        message = f"{path} is not a {kind} in TOML or JSON: {syntax_problem(error, text)}"
        raise InvalidRequestError(message, field=field) from None
    if not isinstance(content, dict):
        raise InvalidRequestError(f"{path} must hold an object", field=field)
    return content


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise on a duplicate key: a second `deny` would silently replace the first."""
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the same key twice: {max(keys, key=keys.count)!r}")
    return found
