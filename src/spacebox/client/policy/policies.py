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
    """Return the policy in `source`, with `allow`, `deny` and `secrets` added to it."""
    if source and not isinstance(source, Mapping):
        source = read(Path(source))
    policy: dict[str, Any] = dict(source) if isinstance(source, Mapping) else {}
    try:
        egress = policy["egress"] = {"default_action": "deny", **policy.get("egress", {})}
        allowed = [*_as_list(egress.get("allow", ())), *_as_list(allow)]
        if _EVERYTHING in allowed:
            egress["default_action"] = "allow"
        egress["allow"] = _expanded([each for each in allowed if each != _EVERYTHING])
        egress["deny"] = _expanded([*_as_list(egress.get("deny", ())), *_as_list(deny)])
        if "tls_interception_exemptions" in policy:
            policy["tls_interception_exemptions"] = _expanded(policy["tls_interception_exemptions"])
        rules = [*policy.get("network_credential_rules", ())]
        scopes = {key: _secret_scope(key) for key in secrets or {}}
    except ValueError as error:
        raise InvalidRequestError(str(error), field="network_policy") from None
    except TypeError:
        message = "a policy's egress must be a table, and its allow and deny lists of destinations"
        raise InvalidRequestError(message, field="network_policy") from None
    for key, secret in (secrets or {}).items():
        name, rule = scopes[key]
        host = rule["destination"]["exact_host"]
        reference = await _credential_id(api, key, secret, host)
        binding = {"env_name": name, "credential_reference_id": reference}
        rule_id = f"{name.lstrip('_')}@{host}"[:120] + f":{len(rules)}"
        rules.append(rule | {"rule_id": rule_id, "credential_placeholder_bindings": [binding]})
    return policy | ({"network_credential_rules": rules} if rules else {})


def read(path: Path) -> dict[str, Any]:
    from spacebox.client.policy import policy_files  # It imports pydantic, which is slow to load.

    return policy_files.read(path)


def _as_list(destinations: Destinations) -> list[str | Mapping[str, Any]]:
    return [destinations] if isinstance(destinations, str | Mapping) else list(destinations)


def _expanded(destinations: Destinations) -> list[dict[str, Any]]:
    return [shorthand.destination(each) for each in _as_list(destinations)]


def _secret_scope(key: str) -> tuple[str, dict[str, Any]]:
    """Parse NAME@HOST into the variable's name and the rule for where its secret may be sent."""
    name, _, where = key.partition("@")
    expanded = shorthand.destination(where) if name and where else {}
    ports = expanded.get("ports", [443])
    if (
        "domain" not in expanded
        or "protocol" in expanded
        or len(ports) > 1
        or where.startswith("http:")
    ):
        raise ValueError("a secret is NAME@HOST, with one exact host that is reached over HTTPS")
    destination = {
        "exact_host": expanded["domain"],
        "port": ports[0],
        "path_prefix": expanded.get("path_prefix"),
    }
    return name, {"destination": destination, "supported_http_methods": expanded.get("methods")}


async def _credential_id(api: Api, key: str, secret: str | _Stored, host: str) -> str:
    if not isinstance(secret, str):
        return secret.id
    try:
        stored = await credentials.store(api, secret, [host], ephemeral=True)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"the secret {key}: {error.message}", field="secrets") from None
    return str(stored["credential_reference_id"])
