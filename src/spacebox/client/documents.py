"""Reads a JSON or TOML file that a user wrote."""

import json
import tomllib
from pathlib import Path
from typing import Any

from spacebox.model.errors import InvalidRequestError
from spacebox.model.text import as_saved


def read(path: Path, kind: str, field: str) -> dict[str, Any]:
    try:
        text = as_saved(path.expanduser().read_bytes())
        as_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        document = (
            json.loads(text, object_pairs_hook=_no_repeats) if as_json else tomllib.loads(text)
        )
        json.dumps(document)  # TOML has dates, and our documents have none.
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}", field=field) from None
    except (ValueError, TypeError, RecursionError) as error:
        message = f"{path} is not a {kind} in TOML or JSON: {error}"
        raise InvalidRequestError(message, field=field) from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"{path} must hold an object", field=field)
    return document


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A second `deny` would silently replace the first."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found
