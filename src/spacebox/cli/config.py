"""Reads the settings: flags over SPACEBOX_* variables over spacebox.toml over the defaults."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from spacebox.cli import repeats
from spacebox.cli.output import say
from spacebox.model import lines, tidying
from spacebox.model.errors import HostError
from spacebox.model.lines import Location
from spacebox.model.paths import Paths
from spacebox.model.settings import Settings
from spacebox.model.text import as_saved, syntax_problem

_PREFIX = "SPACEBOX_"
_NOT_SETTINGS = ("home", "cache")
# Kubernetes makes these for a Service whose name starts with spacebox.
_SERVICE_LINK = re.compile(r"(.*_)?(port|service_host)(_.*)?")
_TLS_FILES = ("tls_cert_file", "tls_key_file")
_KEY_FILES = ("secret_key_file", "cluster_key_file")
_TABLES = ("egress_hosts", "egress_profiles")
_UNITS = re.compile(r"_(mib|seconds|file)$")


@dataclass(frozen=True)
class _Given:
    value: object
    # Says where it was given, or the part of it at a location.
    place: Callable[[Location], str]


def load(flags: Mapping[str, object] | None = None) -> tuple[Paths, Settings]:
    paths = Paths.from_environment(os.environ)
    return paths, read_settings(paths.settings, os.environ, flags or {})


def load_despite_mistakes() -> tuple[Paths, Settings]:
    """For work that a typo must not stop."""
    paths = Paths.from_environment(os.environ)
    try:
        return paths, read_settings(paths.settings, os.environ, {})
    except (HostError, OSError) as error:
        say(f"{error}; carrying on with the default settings")
        return paths, Settings()


def read_settings(file: Path, environ: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    found = _from_file(file) | dict(_from_variables(environ))
    found |= {
        name: _named(value, f"--{name}") for name, value in flags.items() if value is not None
    }
    values = {name: given.value for name, given in found.items()}
    for key in (*_TLS_FILES, *_KEY_FILES):  # A detached server has another directory.
        if isinstance(path := values.get(key), str) and path.strip():
            values[key] = _anchored(key, os.path.expanduser(path.strip()), file.parent)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        # A rule between settings has no location, but names them.
        name, *inner = problem["loc"] or [
            next((word for word in re.findall(r"\w+", message) if word in found), "")
        ]
        inner = [part for part in inner if part != "[key]"]
        where = found[str(name)].place(inner) if name else "settings"
        raise HostError(f"{where}{''.join(f'[{part}]' for part in inner)}: {message}") from None
    for table in _TABLES:
        if given := found.get(table):
            for key in repeats.overridden(table, given.value):
                say(f"{given.place(())}: {key} is given twice, and only the last counts")
    return settings


def _anchored(name: str, path: str, home: Path) -> str:
    anchored = str(home / path)
    # A server may be using the key in its working directory, and no other would open its secrets.
    if name in _KEY_FILES and os.path.isfile(path):
        nearby = str(Path(path).absolute())
        if os.path.realpath(nearby) != os.path.realpath(anchored):
            say(f"{name} depends on the working directory; write it as {nearby}")
            return nearby
    return anchored


def _from_file(file: Path) -> dict[str, _Given]:
    text = ""
    try:
        document = tomllib.loads(text := as_saved(file.read_bytes()) + "\n")
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise HostError(f"{file} is not valid TOML: {syntax_problem(error, text)}") from None

    def line(location: Location) -> str:
        number = lines.line_of(text, tomllib.loads, tidying.as_written(document, location))
        return f"{file}, line {number}" if number else str(file)

    def place(key: str, inner: Location) -> str:
        return f"{line([key, *inner])}: {key}"

    found = {}
    for key, value in document.items():
        name = tidying.key(key).removeprefix(_PREFIX.lower())
        if name in _NOT_SETTINGS:
            raise HostError(f"{place(key, ())} can only be set by {_PREFIX}{name.upper()}")
        if name not in Settings.model_fields:
            hint = f"; did you mean {meant}?" if (meant := _meant(name, 0.6)) else ""
            if isinstance(value, dict) and Settings.model_fields.keys() & map(tidying.key, value):
                hint = "; settings stand at the top of the file, in no table"
            raise HostError(f"{line([key])}: there is no setting {key!r}{hint}")
        if name in found:
            raise HostError(f"{place(key, ())} is given twice")
        found[name] = _Given(value, partial(place, key))
    return found


def _from_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, _Given]]:
    for variable, text in environ.items():
        name = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or name in _NOT_SETTINGS or not text.strip():
            continue
        if name in Settings.model_fields:
            yield name, _named(text.strip(), variable)
        # Other programs may share the prefix, so one that is like none of ours is left alone.
        elif not _SERVICE_LINK.fullmatch(name) and (meant := _meant(name, 0.75, _NOT_SETTINGS)):
            hint = f"did you mean {_PREFIX}{meant.upper()}?"
            raise HostError(f"there is no setting {variable}; {hint}")


def _named(value: object, name: str) -> _Given:
    return _Given(value, lambda _: name)


def _meant(name: str, cutoff: float, also: Collection[str] = ()) -> str | None:
    """A setting's unit is easily left out, and must not count against the likeness."""
    known = {_UNITS.sub("", each): each for each in Settings.model_fields}
    known |= {each: each for each in (*Settings.model_fields, *also)}
    close = difflib.get_close_matches(name, known, 1, cutoff)
    return known[close[0]] if close else None
