"""Reads the settings: flags over SPACEBOX_* variables over spacebox.toml over the defaults."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from spacebox.model.errors import HostError
from spacebox.model.paths import Paths
from spacebox.model.settings import Settings
from spacebox.model.text import as_saved

_PREFIX = "SPACEBOX_"
_NOT_SETTINGS = ("home", "cache")


def load(flags: Mapping[str, object] | None = None) -> tuple[Paths, Settings]:
    paths = Paths.from_environment(os.environ)
    return paths, read_settings(paths.settings, os.environ, flags or {})


def read_settings(file: Path, environ: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    found: dict[str, tuple[object, str]] = {}  # Each value with where it came from.
    for key, value in _read_toml(file).items():
        name = key.strip().lower().replace("-", "_")
        if name not in Settings.model_fields:
            raise HostError(f"{file}: there is no setting {key!r}{_suggestion(name)}")
        found[name] = value, f"{file}: {key}"
    for variable, text in environ.items():
        name = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or name in _NOT_SETTINGS or not text.strip():
            continue
        if name in Settings.model_fields:
            found[name] = text.strip(), variable
        elif hint := _suggestion(name, cutoff=0.85):  # Other programs may share the prefix.
            raise HostError(f"there is no setting {variable}{hint}")
    found |= {name: (value, f"--{name}") for name, value in flags.items() if value is not None}
    try:
        return Settings.model_validate({name: value for name, (value, _) in found.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        where = found[str(problem["loc"][0])][1] if problem["loc"] else "settings"
        where += "".join(f"[{part}]" for part in problem["loc"][1:] if part != "[key]")
        raise HostError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


def _read_toml(file: Path) -> dict[str, object]:
    try:
        return tomllib.loads(as_saved(file.read_bytes()))
    except FileNotFoundError:
        return {}
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise HostError(f"{file} is not valid TOML: {error}") from None


def _suggestion(name: str, cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(name, Settings.model_fields, 1, cutoff)
    return f"; did you mean {close[0]}?" if close else ""
