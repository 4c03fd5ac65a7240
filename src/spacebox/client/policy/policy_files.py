"""Reads and validates a network policy file. An error names the key at fault."""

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


class _PolicyError(Exception):
    def __init__(self, location: Location, message: str) -> None:
        self.location, self.message = location, message


def read(path: Path) -> dict[str, Any]:
    """Return the file's policy, validated but with its short forms unexpanded."""
    document = documents.read(path, "policy", _FIELD)
    try:
        normalized: dict[str, Any] = normalize.policy(document)
        _validate(normalized)
    except normalize.RepeatedKeyError as error:
        location, message = error.location, str(error)
    except _PolicyError as error:
        location, message = error.location, error.message
    else:
        return normalized
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    parts = (str(path), field.removeprefix("."), message)
    raise InvalidRequestError(": ".join(filter(None, parts)), field=_FIELD)


def _validate(normalized: dict[str, Any]) -> None:
    if not isinstance(egress := normalized.get("egress", {}), dict):
        raise _PolicyError(["egress"], "it must be a table, with lists named allow and deny")
    sides = {side: _expanded(egress, ["egress", side]) for side in ("allow", "deny")}
    whole = normalized | {"egress": {"default_action": "deny"} | egress | sides}
    whole["tls_interception_exemptions"] = _expanded(normalized, ["tls_interception_exemptions"])
    try:
        policy.NetworkPolicy.model_validate(whole)
    except ValidationError as error:
        # A misspelt field is also reported as missing. Report the misspelling.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        location, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = _unknown_field_message(str(location[-1]))
        raise _PolicyError(location, message) from None


def _expanded(table: dict[str, Any], location: list[str]) -> list[dict[str, Any]]:
    entries = table.get(location[-1], [])
    found = []
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        if not isinstance(entry, str | dict):
            raise _PolicyError([*location, index], "it must be a destination, such as example.com")
        try:
            # "*" is not a destination. Substitute one, so that later indexes stay right.
            everything = entry == "*" and location[-1] == "allow"
            found.append(shorthand.destination("0.0.0.0/0" if everything else entry))
        except ValueError as error:
            raise _PolicyError([*location, index], str(error)) from None
    return found


def _unknown_field_message(name: str) -> str:
    if name in policy.Egress.model_fields:
        return "it belongs in [egress]"
    if name in policy.NetworkPolicy.model_fields:
        return "it belongs at the top, before any table"
    close = difflib.get_close_matches(name, _FIELDS - {name}, 1)
    return "there is no such field here" + (f"; did you mean {close[0]}?" if close else "")
