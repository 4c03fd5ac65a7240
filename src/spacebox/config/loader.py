"""Loads the settings. Flags override SPACEBOX_* variables, which override spacebox.toml."""

import difflib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from spacebox.config import normalize
from spacebox.config.paths import Paths
from spacebox.config.settings import Host, Settings
from spacebox.model.errors import HostError
from spacebox.util.terminal import say
from spacebox.util.text import decode_normalized, syntax_problem

_PREFIX = "SPACEBOX_"
_NOT_SETTINGS = ("home", "cache")
# Kubernetes sets these variables for any Service whose name starts with spacebox.
_SERVICE_LINK = re.compile(r"(.*_)?(port|service_host)(_.*)?")
_TLS_FILES = ("tls_cert_file", "tls_key_file")
_KERNEL_FILES = ("guest_kernel", "guest_kernel_modules")
_KEY_FILES = ("secret_key_file", "cluster_key_file")
_TABLES = ("egress_hosts", "egress_profiles")
_UNITS = re.compile(r"_(mib|seconds|file)$")


class _Schema(BaseSettings, Settings):
    """Tells the sources what to read. `Settings` itself never reads the environment."""

    # Settings decodes lists and tables itself, since a list may be written with commas.
    model_config = SettingsConfigDict(env_prefix=_PREFIX, enable_decoding=False, defer_build=True)


class _FileSource(TomlConfigSettingsSource):
    """Also accepts a named pipe, byte order marks, and keys with dashes or the prefix."""

    def __init__(self, file: Path) -> None:
        super().__init__(_Schema, file)
        if file.is_fifo():  # The base class reads only regular files.
            self.init_kwargs = self._read_file(file)

    def _read_file(self, file: Path | Traversable) -> dict[str, Any]:
        text = ""
        try:
            document = tomllib.loads(text := decode_normalized(file.read_bytes()) + "\n")
        except ValueError as error:
            raise HostError(f"{file} is not valid TOML: {syntax_problem(error, text)}") from None
        values = {}
        for key, value in document.items():
            name = normalize.key(key).removeprefix(_PREFIX.lower())
            if name in _NOT_SETTINGS:
                raise HostError(f"{file}: {key} can only be set by {_PREFIX}{name.upper()}")
            if name not in Settings.model_fields:
                raise HostError(f"{file}: there is no setting {key!r}; {_advice(name, value)}")
            if name in values:
                raise HostError(f"{file}: {key} is given twice; remove one")
            values[name] = value
        return values


class _VariableSource(EnvSettingsSource):
    """Reads the given environment, and treats a blank variable as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(_Schema)
        ours = {k: v.strip() for k, v in environ.items() if k.startswith(_PREFIX) and v.strip()}
        for variable in ours:
            _reject_misspelt(variable)
        self.env_vars = {variable.lower(): text for variable, text in ours.items()}


def load(flags: Mapping[str, object] | None = None) -> tuple[Paths, Settings]:
    paths = Paths.from_environment(os.environ)
    return paths, read_settings(paths.settings, os.environ, flags or {})


def load_or_defaults() -> tuple[Paths, Settings]:
    """Like `load`, but warn and use the defaults if the settings are invalid."""
    paths = Paths.from_environment(os.environ)
    try:
        return paths, read_settings(paths.settings, os.environ, {})
    except (HostError, OSError) as error:
        say(f"{error}; carrying on with the default settings")
        return paths, Settings()


def read_settings(file: Path, environ: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    if file.is_dir():  # The source would skip it silently.
        raise HostError(f"{file} is not a regular file; replace it with one, or remove it")
    from_file = _FileSource(file)()
    from_variables = _VariableSource(environ)()
    from_flags = {name: value for name, value in flags.items() if value is not None}
    values = from_file | from_variables | from_flags

    def origin(name: str) -> str:
        if name in from_flags:
            return f"--{name}"
        return f"{_PREFIX}{name.upper()}" if name in from_variables else f"{file}: {name}"

    # A detached server runs in another directory.
    for key in (*_TLS_FILES, *_KEY_FILES, *_KERNEL_FILES):
        if isinstance(written := values.get(key), str) and written.strip():
            path = Path(os.path.expanduser(written.strip()))
            values[key] = str(file.parent / path)
            if key in _KEY_FILES:
                _reject_key_in_working_directory(origin(key), path, file.parent)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        # An error from a cross-field check has no location, so look for a name in its message.
        mentioned = next((word for word in re.findall(r"\w+", message) if word in values), "")
        name, *inner = problem["loc"] or [mentioned]
        where = origin(str(name)) if name else "settings"
        where += "".join(f"[{part}]" for part in inner if part != "[key]")
        if problem["type"] == "list_type" and isinstance(problem["input"], dict) and inner:
            message += '; a name with dots needs quotes, as in "example.com" = ...'
        raise HostError(f"{where}: {message}") from None
    for table in _TABLES:
        for key in _repeated_keys(table, values.get(table, {})):
            say(f"{origin(table)}: {key} is given twice, and only the last counts")
    return settings


def _reject_key_in_working_directory(origin: str, path: Path, home: Path) -> None:
    """The first release read the key from there, and no other key opens the secrets it sealed."""
    if os.path.isfile(path) and os.path.realpath(path) != os.path.realpath(home / path):
        raise HostError(
            f"{origin}: a relative path starts at the home, {home}, but the working directory "
            f"has a key at {path}. To keep using that key, set it to {path.absolute()}"
        )


def _repeated_keys(name: str, table: Any) -> list[str]:
    """Find the keys that a later one overrides, in a valid table or in its JSON."""
    objects: list[list[str]] = []
    if isinstance(table, str):
        json.loads(table.strip(), object_pairs_hook=lambda o: objects.append([k for k, _ in o]))
    else:
        objects.append(list(table))
    *inner, outermost = objects
    canonical = TypeAdapter(Host).validate_python if name == "egress_hosts" else str.strip
    counts = [Counter(map(canonical, outermost)), *map(Counter, inner)]
    return [key for count in counts for key in count if count[key] > 1]


def _reject_misspelt(variable: str) -> None:
    name = variable.removeprefix(_PREFIX).lower()
    if name in Settings.model_fields or name in _NOT_SETTINGS or _SERVICE_LINK.fullmatch(name):
        return
    # Other programs may share the prefix, so ignore a name that resembles none of ours.
    if closest := _closest_setting(name, 0.75, _NOT_SETTINGS):
        raise HostError(f"there is no setting {variable}; did you mean {_PREFIX}{closest.upper()}?")


def _advice(unknown: str, value: object) -> str:
    if isinstance(value, dict) and Settings.model_fields.keys() & map(normalize.key, value):
        return "settings stand at the top of the file, in no table"
    return (
        f"did you mean {closest}?" if (closest := _closest_setting(unknown, 0.6)) else "remove it"
    )


def _closest_setting(name: str, cutoff: float, also: Collection[str] = ()) -> str | None:
    """Find the setting with the most similar name, with or without its unit suffix."""
    known = {_UNITS.sub("", each): each for each in Settings.model_fields}
    known |= {each: each for each in (*Settings.model_fields, *also)}
    close = difflib.get_close_matches(name, known, 1, cutoff)
    return known[close[0]] if close else None
