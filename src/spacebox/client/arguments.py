"""Converts the arguments of a sandbox's methods to the API's JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from spacebox.client.results import SandboxInfo, SnapshotInfo, sandbox_info
from spacebox.client.transport.api import check_operation
from spacebox.model.errors import InvalidRequestError, NotFoundError
from spacebox.model.sandbox.command_limits import Limits


def duration(field: str, seconds: float | None) -> str | None:
    if seconds is not None and not 0 < seconds < 1e9:
        raise InvalidRequestError(f"{field} must be a positive number of seconds", field=field)
    return None if seconds is None else f"{max(seconds, 0.001):.3f}s"


def filters(
    metadata: Mapping[str, str | int | bool] | None, state: str | Sequence[str]
) -> dict[str, Any]:
    if any("=" in key for key in metadata or {}):
        raise InvalidRequestError("a key with = in it can't be filtered by", field="metadata")
    pairs = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in (metadata or {}).items()
    ]
    return {"metadata": pairs, "state": [state] if isinstance(state, str) else list(state)}


def snapshot_id(snapshot: str | SnapshotInfo) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.id


def registry_login(image: str | None) -> dict[str, str] | None:
    """Return the user's login for the image's registry. This may run a credential helper."""
    from spacebox.client.builds.logins import logins_for

    return next(iter(logins_for([image or ""]).values()), None)


def command_body(
    command: str | Sequence[str],
    *,
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout: float | None,
    limits: Limits | None = None,
) -> dict[str, Any]:
    body: dict[str, Any] = {
        "command": ["sh", "-c", command] if isinstance(command, str) else list(command),
        "env": dict(env or {}),
        "cwd": cwd,
        "user": user,
        "timeout": duration("timeout", timeout),
        "start": True,
    }
    if limits is not None:
        if not isinstance(limits, Limits):
            raise InvalidRequestError("limits must be a spacebox.Limits", field="limits")
        body["limits"] = asdict(limits) | {"cpu_time": duration("limits.cpu_time", limits.cpu_time)}
    return body


def sandbox_after(accepted: Mapping[str, Any]) -> SandboxInfo:
    """Return the sandbox from a finished operation's reply, or raise the operation's error."""
    check_operation(accepted)
    if "sandbox" not in accepted:
        raise NotFoundError("the sandbox was deleted", resource="sandbox")
    return sandbox_info(accepted["sandbox"])
