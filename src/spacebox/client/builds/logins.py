"""Finds the user's logins to image registries, where skopeo, podman and docker keep them."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.references import DOCKER_HUB, canonical_registry, parse
from spacebox.util.text import decode_normalized

Login = dict[str, str]

# The key under which `docker login` stores Docker Hub.
_HUB_KEY = "https://index.docker.io/v1/"
_LEGACY_FILE = ".dockercfg"
_HELPER_TIMEOUT_SECONDS = 60


def logins_for(references: Iterable[str]) -> dict[str, Login]:
    """Return the user's logins for the registries of these images, by registry."""
    logins: dict[str, Login] = {}
    for registry, repository in dict.fromkeys(_repositories(references)):
        found = (_login_from_file(path, registry, repository) for path in _files())
        login = next(filter(None, found), None)
        if login and logins.setdefault(registry, login) != login:
            raise InvalidRequestError(
                f"the images on {registry} have different logins, and a build can use only one"
            )
    return logins


def _repositories(references: Iterable[str]) -> Iterator[tuple[str, str]]:
    for text in references:
        with suppress(InvalidRequestError):  # It names a template, or the server will refuse it.
            reference = parse(text)
            yield reference.registry, reference.repository


def _canonical(key: str) -> str:
    """Return the registry of a login's key, which older tools wrote as a URL."""
    if key.startswith(("http://", "https://")):
        key = key.split("/")[2]
    try:
        return canonical_registry(key)
    except ValueError:  # The key may name a namespace.
        return key


def _files() -> Iterator[Path]:
    def from_env(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default)

    home = Path.home()
    primary = home / ".config/containers/auth.json"
    if sys.platform == "linux":
        runtime = os.environ.get("XDG_RUNTIME_DIR")
        directory = f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}"
        primary = Path(directory, "auth.json")
    paths = (
        from_env("REGISTRY_AUTH_FILE", primary),
        from_env("XDG_CONFIG_HOME", home / ".config") / "containers/auth.json",
        from_env("DOCKER_CONFIG", home / ".docker") / "config.json",
        home / _LEGACY_FILE,
    )
    return filter(os.path.exists, dict.fromkeys(paths))


def _login_from_file(path: Path, registry: str, repository: str) -> Login | None:
    try:
        config = json.loads(decode_normalized(path.read_bytes()).strip() or "{}")
        if path.name == _LEGACY_FILE:
            config = {"auths": config}
        return _login_from_config(config, registry, repository)
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        # The cause is dropped, since it may quote a secret.
        raise InvalidRequestError(f"{path} is not a valid file of registry logins") from None


def _login_from_config(config: Any, registry: str, repository: str) -> Login | None:
    for key, helper in (config.get("credHelpers") or {}).items():
        if helper and _canonical(key) == registry:
            return _login_from_helper(helper, key, required=True)
    entries = config.get("auths") or {}
    parts = [registry, *repository.split("/")]
    namespaces = ["/".join(parts[:length]) for length in range(len(parts), 0, -1)]
    aliases = [key for key in entries if _canonical(key) == registry]
    for key in (*namespaces, *aliases):
        if login := _login_from_entry(entries.get(key) or {}):
            return login
    if store := config.get("credsStore"):
        key = _HUB_KEY if registry == DOCKER_HUB else next(iter(aliases), registry)
        # A store serves every registry, so a broken one must not stop the use of public images.
        return _login_from_helper(store, key, required=False)
    return None


def _login_from_entry(entry: Any) -> Login | None:
    if not entry.get("auth"):
        return _login(entry.get("username"), entry.get("password"))
    username, password = base64.b64decode(entry["auth"], validate=True).decode().split(":", 1)
    return _login(username, password)


def _login(username: object, password: object) -> Login | None:
    # An identity token can't be used as a password.
    if not username or not password or username == "<token>":
        return None
    if not isinstance(username, str) or not isinstance(password, str):
        raise TypeError
    return {"username": username, "password": password}


def _login_from_helper(helper: str, server: str, *, required: bool) -> Login | None:
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError
    name = f"docker-credential-{helper}"
    try:
        answer = subprocess.run(
            [shutil.which(name) or name, "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT_SECONDS,
        )
        if answer.returncode and b"credentials not found" in answer.stdout:
            return None
        answer.check_returncode()
        fields = json.loads(answer.stdout)
        return _login(fields["Username"], fields["Secret"])
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        if required:
            raise InvalidRequestError(f"{name} is missing or failed for {server}") from None
        return None
