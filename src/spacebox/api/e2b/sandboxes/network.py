"""E2B's egress fields as a native network policy, and back."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spacebox.api.e2b.secrets import NAME
from spacebox.control.network.credentials import Draft
from spacebox.control.services import Services
from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import hostnames
from spacebox.model.network.policy import (
    MAX_DESTINATIONS,
    MAX_HEADER_PARTS,
    MAX_HEADER_RULES,
    MAX_NAME_SERVERS,
    Destination,
    Egress,
    HeaderPart,
    HeaderRule,
    NetworkPolicy,
    SocksProxy,
    suggests_credential,
)

_EVERYTHING = "0.0.0.0/0"
_DEFAULT_DNS_SERVERS = ["8.8.8.8"]
_LOGIN_BYTES = 255
_HEADER_VALUE = re.compile(r"[\t -~]{0,8192}")
_PLACEHOLDER = re.compile(rf"\$\{{e2b\.secrets\.({NAME.pattern})\}}")
_NOT_OFFERED = {
    "${e2b.secrets.v2.": "randomized placeholders are not offered",
    "${e2b.identity.": "workload identity tokens are not offered",
    "${e2b.": "it has a placeholder that is not ${e2b.secrets.NAME}",
}

_Entries = Annotated[list[str], Field(max_length=MAX_DESTINATIONS)]


class _Fields(BaseModel):
    # A misspelt rule must never pass for an absent one.
    model_config = ConfigDict(strict=True, extra="forbid")


class Transform(_Fields):
    headers: dict[str, str] | None = Field(None, max_length=32, repr=False)


class Rule(_Fields):
    transform: Transform | None = None


class EgressProxy(_Fields):
    address: str
    username: str | None = Field(None, repr=False)
    password: str | None = Field(None, repr=False)
    tls: dict[str, Any] | None = None


class EgressFields(_Fields):
    allow_out: _Entries | None = Field(None, alias="allowOut")
    deny_out: _Entries | None = Field(None, alias="denyOut")
    dns_servers: list[str] | None = Field(None, alias="dnsServers", max_length=MAX_NAME_SERVERS)
    egress_proxy: EgressProxy | None = Field(None, alias="egressProxy")
    rules: dict[str, Annotated[list[Rule], Field(max_length=16)]] | None = Field(
        None, max_length=MAX_HEADER_RULES
    )


async def policy_for(
    services: Services,
    organization_id: str,
    egress: EgressFields | None,
    allow_internet_access: bool | None,
) -> NetworkPolicy:
    """Header values and the proxy's login become credentials, which go with their last use."""
    egress = egress or EgressFields.model_validate({})
    values = [v for rules in (egress.rules or {}).values() for v in _headers(rules).values()]
    wanted = {name.lower() for value in values for name in _PLACEHOLDER.findall(value)}
    if len(wanted) > MAX_HEADER_PARTS:
        message = f"rules may name {MAX_HEADER_PARTS} secrets"
        raise InvalidRequestError(message, field="rules")
    translator = PolicyTranslator(await services.secrets.credential_ids(organization_id, wanted))
    policy = translator.policy(egress, allow_internet_access)
    for server in policy.egress.name_servers or ():
        services.policies.check_reachable(server, "dnsServers")
    if policy.egress_proxy:
        services.policies.check_reachable(policy.egress_proxy.host, "egressProxy.address")
    await services.credentials.add_ephemeral(organization_id, translator.credentials)
    return policy


def describe(policy: NetworkPolicy) -> dict[str, Any]:
    """E2B's fields have no place for ports, methods and paths, so those are left out."""
    egress = policy.egress
    denied = _entries(egress.deny)
    if egress.default_action == "deny" and _EVERYTHING not in denied:
        denied.append(_EVERYTHING)
    hosts = [rule.host for rule in policy.header_rules]
    hosts += [rule.destination.exact_host for rule in policy.network_credential_rules]
    found: dict[str, Any] = {
        "allowOut": _entries(egress.allow),
        "denyOut": denied,
        "rules": {host: [{"transform": {}}] for host in hosts},
    }
    found = {name: value for name, value in found.items() if value}
    if proxy := policy.egress_proxy:
        found["egressProxy"] = {"address": hostnames.join_authority(proxy.host, proxy.port)}
    servers = egress.name_servers
    if servers != _DEFAULT_DNS_SERVERS and (servers is not None or egress.allows_a_name):
        found["dnsServers"] = servers or []
    return found


class PolicyTranslator:
    def __init__(self, secret_ids: Mapping[str, str]) -> None:
        self._secret_ids = secret_ids
        # What the policy needs stored.
        self.credentials: list[Draft] = []

    def policy(self, egress: EgressFields, allow_internet_access: bool | None) -> NetworkPolicy:
        native_egress = _native_egress(egress, offline=allow_internet_access is False)
        proxy = self._proxy(egress.egress_proxy) if egress.egress_proxy else None
        rules = [self._header_rule(*each) for each in (egress.rules or {}).items()]
        with _errors_for_field("rules"):
            return NetworkPolicy(egress=native_egress, header_rules=rules, egress_proxy=proxy)

    def _header_rule(self, host: str, rules: list[Rule]) -> HeaderRule:
        field, headers = f"rules[{host[:255]!r}]", {}
        with _errors_for_field(field):
            host = hostnames.canonical_pattern(host)
        for name, value in _headers(rules).items():
            with _errors_for_field(f"{field}, header {name[:128]!r}"):
                headers[name] = list(self._parts(host, name, value))
                HeaderRule(host=host, headers={name: []})  # So that the error names it.
        with _errors_for_field(field):
            return HeaderRule(host=host, headers=headers)

    def _parts(self, host: str, header: str, value: str) -> Iterator[HeaderPart]:
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError("a value must be up to 8192 printable ASCII characters")
        for index, piece in enumerate(_PLACEHOLDER.split(value.strip())):
            if index % 2:
                if piece.lower() not in self._secret_ids:
                    raise ValueError(f"there is no secret named {piece}")
                yield HeaderPart(credential_reference_id=self._secret_ids[piece.lower()])
            elif why := next((why for text, why in _NOT_OFFERED.items() if text in piece), None):
                raise ValueError(why)
            elif piece:
                masked = suggests_credential(header)
                credential_id = self._add_credential(piece, [host] if masked else None)
                yield HeaderPart(credential_reference_id=credential_id, masked=masked)

    def _proxy(self, proxy: EgressProxy) -> SocksProxy:
        if proxy.tls not in (None, {"enabled": False}):
            message = "egressProxy.tls is not offered; the proxy must speak plain SOCKS5"
            raise InvalidRequestError(message, field="egressProxy.tls")
        with _errors_for_field("egressProxy.address"):
            host, port = hostnames.split_authority(proxy.address)
            if port is None:
                raise ValueError("it must be HOST:PORT")
        with _errors_for_field("egressProxy"):
            login = [proxy.username or "", proxy.password or ""]
            if any(len(each.encode(errors="replace")) > _LOGIN_BYTES for each in login):
                raise ValueError(f"username and password may each have {_LOGIN_BYTES} bytes")
            username, password = (self._add_credential(each) if each else None for each in login)
            return SocksProxy(
                host=host, port=port, username_reference_id=username, password_reference_id=password
            )

    def _add_credential(self, literal: str, hosts: list[str] | None = None) -> str:
        if len(self.credentials) >= MAX_HEADER_PARTS:
            raise ValueError(f"a sandbox's rules may hold {MAX_HEADER_PARTS} values in all")
        if re.search("[\ud800-\udfff]", literal):
            raise ValueError("it is not valid Unicode")
        self.credentials.append(Draft(literal, hosts))
        return self.credentials[-1].id


def _headers(rules: list[Rule]) -> dict[str, str]:
    """A later rule's header replaces an earlier one's."""
    each_set = [rule.transform.headers or {} for rule in rules if rule.transform]
    return {name.lower(): value for headers in each_set for name, value in headers.items()}


def _native_egress(egress: EgressFields, *, offline: bool) -> Egress:
    allow = _destinations("allowOut", egress.allow_out)
    deny = _destinations("denyOut", egress.deny_out)
    denies_all, servers = offline or _cover_everything(deny), egress.dns_servers
    if any(each.pattern for each in allow):
        if not denies_all:  # It would look like a restriction, and be none.
            message = f"with a name in allowOut, denyOut must hold ALL_TRAFFIC ({_EVERYTHING})"
            raise InvalidRequestError(message, field="denyOut")
        servers = _DEFAULT_DNS_SERVERS if servers is None else servers
    with _errors_for_field("dnsServers"):
        if not all(
            isinstance(hostnames.as_address(s), ipaddress.IPv4Address) for s in servers or ()
        ):
            raise ValueError("each must be an IPv4 address")
        return Egress(
            default_action="deny" if denies_all and not _cover_everything(allow) else "allow",
            allow=allow,
            deny=deny,
            allow_beats_deny=bool(allow and deny),
            name_servers=servers,
        )


def _destinations(field: str, entries: list[str] | None) -> list[Destination]:
    found = []
    for index, entry in enumerate(entries or ()):
        with _errors_for_field(f"{field}[{index}]"):
            found.append(_destination(entry, allowed=field == "allowOut"))
    return found


def _destination(entry: str, *, allowed: bool) -> Destination:
    """An allowed address takes any protocol, uninspected. A name takes HTTP and HTTPS."""
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        if not allowed:
            raise ValueError("it must be an address or a CIDR range, not a name") from None
        return Destination(wildcard_domain=entry) if "*" in entry else Destination(domain=entry)
    where = {"cidr": str(network)} if "/" in entry else {"ip": entry}
    return Destination.model_validate(where | ({"protocol": "tcp"} if allowed else {}))


def _cover_everything(destinations: list[Destination]) -> bool:
    """Guests have IPv4 alone."""
    ranges = [n for each in destinations if isinstance(n := each.network, ipaddress.IPv4Network)]
    return any(each.prefixlen == 0 for each in ipaddress.collapse_addresses(ranges))


def _entries(destinations: list[Destination]) -> list[str]:
    hosts = (each.pattern or each.ip or each.cidr for each in destinations)
    return list(dict.fromkeys(filter(None, hosts)))


@contextmanager
def _errors_for_field(field: str) -> Iterator[None]:
    """Gives the reason alone. Pydantic's whole message would quote the input."""
    try:
        yield
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        message = f"{field}: {reason.removeprefix('Value error, ')}"
        raise InvalidRequestError(message, field=field) from None
