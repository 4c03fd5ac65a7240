"""Reads a network policy that a person wrote, and names the key of a mistake in it."""

import difflib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from spacebox.client import documents
from spacebox.config import normalize
from spacebox.config.normalize import Location
from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import policy, shorthand

_FIELD = "network_policy"
_FIELDS = {
    name
    for part in vars(policy).values()
    if isinstance(part, type) and issubclass(part, BaseModel) and part is not BaseModel
    for name in part.model_fields
}


class _MistakeError(Exception):
    def __init__(self, location: Location, message: str) -> None:
        self.location, self.message = location, message


def read(path: Path) -> dict[str, Any]:
    """Its short forms stay short."""
    document = documents.read(path, "policy", _FIELD)
    try:
        tidy: dict[str, Any] = normalize.policy(document)
        _check(tidy)
    except normalize.RepeatedKeyError as error:
        location, message = error.location, str(error)
    except _MistakeError as error:
        location, message = error.location, error.message
    else:
        return tidy
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    parts = (str(path), field.removeprefix("."), message)
    raise InvalidRequestError(": ".join(filter(None, parts)), field=_FIELD)


def _check(tidy: dict[str, Any]) -> None:
    if not isinstance(egress := tidy.get("egress", {}), dict):
        raise _MistakeError(["egress"], "it must be a table, with lists named allow and deny")
    sides = {side: _long(egress, ["egress", side]) for side in ("allow", "deny")}
    whole = tidy | {"egress": {"default_action": "deny"} | egress | sides}
    whole["tls_interception_exemptions"] = _long(tidy, ["tls_interception_exemptions"])
    try:
        policy.NetworkPolicy.model_validate(whole)
    except ValidationError as error:
        # A misspelt field is also a missing one, and the spelling is the cause.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        location, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = _unknown(str(location[-1]))
        raise _MistakeError(location, message) from None


def _long(holder: dict[str, Any], location: list[str]) -> list[dict[str, Any]]:
    entries = holder.get(location[-1], [])
    found = []
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        if not isinstance(entry, str | dict):
            raise _MistakeError([*location, index], "it must be a destination, such as example.com")
        try:
            # The whole internet is no destination. Something takes its place, to keep the count.
            everything = entry == "*" and location[-1] == "allow"
            found.append(shorthand.destination("0.0.0.0/0" if everything else entry))
        except ValueError as error:
            raise _MistakeError([*location, index], str(error)) from None
    return found


def _unknown(name: str) -> str:
    if name in policy.Egress.model_fields:
        return "it belongs in [egress]"
    if name in policy.NetworkPolicy.model_fields:
        return "it belongs at the top, before any table"
    close = difflib.get_close_matches(name, _FIELDS - {name}, 1)
    return "there is no such field here" + (f"; did you mean {close[0]}?" if close else "")
