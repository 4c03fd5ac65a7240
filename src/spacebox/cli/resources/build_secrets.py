"""Reads `--secret` as `docker build` takes it."""

import os
from pathlib import Path

from spacebox.model.errors import InvalidRequestError

_KEYS = ("id", "type", "src", "source", "env")


def is_for_a_mount(flag: str) -> bool:
    return flag.partition("=")[0].lower() in _KEYS


def parse(flag: str) -> tuple[str, str | Path]:
    """Return the secret's id, and its value or its file."""
    options = {key.lower(): value for key, _, value in (x.partition("=") for x in flag.split(","))}
    kind, name = options.get("type"), options.get("id")
    if not name or options.keys() - _KEYS or kind not in (None, "file", "env"):
        raise InvalidRequestError("--secret takes id=ID, and then ,src=FILE or ,env=NAME")
    source = options.get("src") or options.get("source")
    # With neither, the id names a variable if there is one, and otherwise a file.
    if kind == "env" or "env" in options or (not (kind or source) and name in os.environ):
        if (variable := options.get("env") or source or name) not in os.environ:
            raise InvalidRequestError(f"--secret id={name}: there is no variable {variable} here")
        return name, os.environ[variable]
    return name, Path(source or name).expanduser()
