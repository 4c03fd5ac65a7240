"""Builds a network policy from a file, short destinations and secrets. The server checks it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from spacebox.client import credentials
from spacebox.client.transport.api import Api
from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import shorthand


class _Stored(Protocol):
    @property
    def id(self) -> str: ...


Destinations = str | Sequence[str | Mapping[str, Any]]
Secrets = Mapping[str, str | _Stored]
PolicySource = Mapping[str, Any] | str | os.PathLike[str]

_EVERYTHING = "*"


async def build(
    api: Api,
    source: PolicySource | None,
    allow: Destinations,
    deny: Destinations,
    secrets: Secrets | None,
) -> dict[str, Any]:
    """The other three add to `source`."""
    policy = dict(source) if isinstance(source, Mapping) else read(Path(source)) if source else {}
    try:
        egress = policy["egress"] = {"default_action": "deny", **policy.get("egress", {})}
        allowed = [*_listed(egress.get("allow", ())), *_listed(allow)]
        if _EVERYTHING in allowed:
            egress["default_action"] = "allow"
        egress["allow"] = _long([each for each in allowed if each != _EVERYTHING])
        egress["deny"] = _long([*_listed(egress.get("deny", ())), *_listed(deny)])
        if "tls_interception_exemptions" in policy:
            policy["tls_interception_exemptions"] = _long(policy["tls_interception_exemptions"])
        rules = [*policy.get("network_credential_rules", ())]
        scopes = {key: _scope(key) for key in secrets or {}}
    except ValueError as error:
        raise InvalidRequestError(str(error), field="network_policy") from None
    except TypeError:
        message = "a policy's egress must be a table, and its allow and deny lists of destinations"
        raise InvalidRequestError(message, field="network_policy") from None
    for key, secret in (secrets or {}).items():
        name, rule = scopes[key]
        host = rule["destination"]["exact_host"]
        reference = await _reference(api, key, secret, host)
        binding = {"env_name": name, "credential_reference_id": reference}
        rule_id = f"{name.lstrip('_')}@{host}"[:120] + f":{len(rules)}"
        rules.append(rule | {"rule_id": rule_id, "credential_placeholder_bindings": [binding]})
    return policy | ({"network_credential_rules": rules} if rules else {})


def read(path: Path) -> dict[str, Any]:
    from spacebox.client.policy import policy_files  # It imports pydantic, which is slow to load.

    return policy_files.read(path)


def _listed(destinations: Destinations) -> list[str | Mapping[str, Any]]:
    return [destinations] if isinstance(destinations, str | Mapping) else list(destinations)


def _long(destinations: Destinations) -> list[dict[str, Any]]:
    return [shorthand.destination(each) for each in _listed(destinations)]


def _scope(key: str) -> tuple[str, dict[str, Any]]:
    name, _, where = key.partition("@")
    long = shorthand.destination(where) if name and where else {}
    ports = long.get("ports", [443])
    if "domain" not in long or "protocol" in long or len(ports) > 1 or where.startswith("http:"):
        raise ValueError("a secret is NAME@HOST, with one exact host that is reached over HTTPS")
    destination = {
        "exact_host": long["domain"],
        "port": ports[0],
        "path_prefix": long.get("path_prefix"),
    }
    return name, {"destination": destination, "supported_http_methods": long.get("methods")}


async def _reference(api: Api, key: str, secret: str | _Stored, host: str) -> str:
    if not isinstance(secret, str):
        return secret.id
    try:
        stored = await credentials.store(api, secret, [host], ephemeral=True)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"the secret {key}: {error.message}", field="secrets") from None
    return str(stored["credential_reference_id"])
