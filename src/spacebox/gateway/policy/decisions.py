"""Pure functions that decide what a guest may reach. They raise DeniedError to deny."""

import ipaddress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import takewhile

from spacebox.gateway.policy import paths
from spacebox.gateway.policy.errors import DeniedError
from spacebox.gateway.policy.operator import Operator
from spacebox.model.network import addresses, hostnames
from spacebox.model.network.policy import WEB_PORTS
from spacebox.model.network.rules import Rule, Ruleset

_THIS_HOST = ("loopback", "unspecified")
_NEVER_A_MIRROR = ("metadata", "link-local", "multicast", "unspecified")


class Handling(IntEnum):
    """How closely a connection is inspected."""

    RAW = 0
    # Plain HTTP is checked request by request, and TLS by its SNI alone.
    BY_NAME = 1
    TERMINATED = 2


@dataclass(frozen=True)
class Target:
    """`host` is a canonical name or address."""

    host: str
    port: int

    def __str__(self) -> str:
        return hostnames.join_authority(self.host, self.port)

    @cached_property
    def address(self) -> hostnames.Address | None:
        return hostnames.as_address(self.host)


@dataclass(frozen=True)
class RequestLine:
    """The method and path of a request."""

    method: str
    path: str


@dataclass(frozen=True)
class Peer:
    """An address that a target resolves to. `local` means that it belongs to this host."""

    address: hostnames.Address
    local: bool = False
    # The kind of refused range that it is in, if any.
    kind: str | None = field(init=False)

    def __post_init__(self) -> None:
        kind = addresses.refused_kind(self.address) or ("this host's own" if self.local else None)
        object.__setattr__(self, "kind", kind)


def allow_lookup(ruleset: Ruleset, name: str) -> Rule:
    """Allow the lookup of a name if the policy allows any connection to it."""
    for rule in ruleset.rules:
        if rule.covers_host(name, None) and (rule.allow or not (rule.ports or rule.conditional)):
            return _require_allow(rule, name)
    raise AssertionError("the last rule covers everything")


def needs_synthetic_ip(ruleset: Ruleset, operator: Operator, name: str) -> bool:
    """Whether the guest gets a synthetic address, so that we know the name when it connects."""
    return (
        ruleset.restricting
        or operator.mirrors_name(name)
        or any(name == registry for registry, _ in ruleset.registries)
        or operator.proxy_for(name) is not None
        or any(rule.pattern and rule.covers_host(name, None) for rule in ruleset.rules)
        or any(rule.destination.exact_host == name for rule in ruleset.credentials)
        or ruleset.header_rule_for(name) is not None
    )


def admit(ruleset: Ruleset, operator: Operator, target: Target) -> tuple[Rule, Handling]:
    """Decide on a connection. Individual requests on it may still be denied."""
    per_request = any(
        each.destination.exact_host == target.host
        and (each.require_credential or each.destination.port == target.port)
        for each in ruleset.credentials
    )
    per_request |= target.port == 443 and ruleset.header_rule_for(target.host) is not None
    covering = _covering(ruleset, target)
    rule = _require_allow(next(r for r in covering if r.allow or not r.conditional), str(target))
    # A denial by method or path forces inspection only on web ports, or on ports that it names.
    narrowing = covering[: covering.index(rule)]
    per_request |= any(each.ports or target.port in WEB_PORTS for each in narrowing)
    allowing = takewhile(lambda each: each.allow, covering[len(narrowing) :])
    rule = next((each for each in allowing if each.protocol == "tcp"), rule)
    if per_request or rule.conditional:
        return rule, Handling.TERMINATED
    if not ruleset.restricting:
        return rule, _open_handling(operator, target, rule)
    web = target.port in WEB_PORTS or operator.mirrors_port(target.host, target.port)
    if rule.protocol == "tcp" or (rule.protocol is None and not web):
        return rule, Handling.RAW
    exempt = not ruleset.intercept or any(_covers(each, target) for each in ruleset.exemptions)
    return rule, Handling.BY_NAME if exempt else Handling.TERMINATED


def allow_request(ruleset: Ruleset, target: Target, line: RequestLine) -> Rule:
    rule = next(each for each in _covering(ruleset, target) if _applies(each, line))
    shown = line.path if len(line.path) <= 100 else f"{line.path[:100]}..."
    narrowed = not rule.allow and any(each.conditional for each in _covering(ruleset, target))
    return _require_allow(rule, f"{line.method} {shown} on {target}" if narrowed else str(target))


def limits_methods(ruleset: Ruleset, target: Target) -> bool:
    return any(rule.methods and _covers(rule, target) for rule in ruleset.rules) or any(
        rule.supported_http_methods and rule.destination.exact_host == target.host
        for rule in ruleset.credentials
    )


def check_peer(
    ruleset: Ruleset,
    operator: Operator,
    target: Target,
    line: RequestLine | None,
    peer: Peer | None,
) -> None:
    """Check an address of an allowed target. `peer` is None if only a proxy can resolve it."""
    if peer is None:
        _check_unresolved(ruleset, operator, target)
        return
    forms = (peer.address, *addresses.embedded(peer.address))
    for rule in ruleset.rules:
        if not rule.allow and rule.network and rule.covers_port(target.port):
            if target.address is None and any(form in rule.network for form in forms):
                _require_allow(rule, f"the address of {target}")
        elif rule.allow and _overrides_denials(rule, target, line, peer):
            break
    if peer.kind is None:
        return
    if target.port == operator.api_port and (peer.local or peer.kind in _THIS_HOST):
        raise DeniedError("api_port", f"{target} is spacebox's own API, which no setting opens")
    if _is_listed(ruleset, operator, target) and peer.kind not in _NEVER_A_MIRROR:
        return
    where = f"{target} leads to a refused address ({peer.kind})"
    if not any(peer.address in each for each in operator.allow_ranges):
        lift = "its range in SPACEBOX_EGRESS_ALLOW_RANGES"
        lift += "" if target.address else ", or its name in SPACEBOX_EGRESS_MIRRORS"
        raise DeniedError("refused_range", f"{where}; the operator would have to list {lift}")
    allowing = (
        r for r in _covering(ruleset, target) if r.allow and (not line or _applies(r, line))
    )
    if not any(_names_its_destination(rule, operator) for rule in allowing):
        message = f"{where}; SPACEBOX_EGRESS_ALLOW_RANGES opens it only to a rule that names it"
        raise DeniedError("unnamed_range", message)


def check_proxy_peer(operator: Operator, proxy: Target, peer: Peer | None) -> None:
    """Check the address of a sandbox's own proxy, as if an allow rule named the proxy."""
    network = ipaddress.ip_network(proxy.address) if proxy.address else None
    named = Rule(True, "egress_proxy", None if network else proxy.host, network)
    check_peer(Ruleset((named,), restricting=True, intercept=False), operator, proxy, None, peer)


def is_allowed_by_name(ruleset: Ruleset, target: Target) -> bool:
    return any(rule.allow and rule.pattern for rule in _covering(ruleset, target))


def _overrides_denials(rule: Rule, target: Target, line: RequestLine | None, peer: Peer) -> bool:
    """Whether this allow rule overrides later deny rules, as it does where allow beats deny."""
    by_address = rule.network and peer.address in rule.network and rule.covers_port(target.port)
    applies = not rule.conditional or (line and _applies(rule, line))
    return bool((by_address or _covers(rule, target)) and applies)


def _check_unresolved(ruleset: Ruleset, operator: Operator, target: Target) -> None:
    if target.port == operator.api_port or target.host.rpartition(".")[2] == "localhost":
        raise DeniedError("api_port", f"{target} can't be resolved here, and may be this host")
    if not is_allowed_by_name(ruleset, target) and not _is_listed(ruleset, operator, target):
        message = f"{target} can't be resolved here, so the proxy gets it only if a rule names it"
        raise DeniedError("unnamed_range", message)


def _is_listed(ruleset: Ruleset, operator: Operator, target: Target) -> bool:
    """Whether the operator lists the target as a mirror, or as a registry for this sandbox."""
    where = target.host, target.port
    return operator.mirrors_port(*where) or ruleset.opens_registry(*where)


def _open_handling(operator: Operator, target: Target, rule: Rule) -> Handling:
    # A mirror may share its private address with other sites, and few proxies tunnel to port 80.
    by_name = (rule.pattern and rule.protocol == "http") or (
        rule.protocol != "tcp"
        and (
            operator.mirrors_port(target.host, target.port)
            or (target.port == 80 and operator.proxy_for(target.host))
        )
    )
    return Handling.BY_NAME if by_name else Handling.RAW


def _covers(rule: Rule, target: Target) -> bool:
    return rule.covers_port(target.port) and rule.covers_host(target.host, target.address)


def _covering(ruleset: Ruleset, target: Target) -> list[Rule]:
    return [rule for rule in ruleset.rules if _covers(rule, target)]


def _applies(rule: Rule, line: RequestLine) -> bool:
    under = paths.surely_under if rule.allow else paths.possibly_under
    method = line.method if rule.allow else line.method.upper()
    return (not rule.methods or method in rule.methods) and (
        not rule.path_prefix or under(rule.path_prefix, line.path)
    )


def _names_its_destination(rule: Rule, operator: Operator) -> bool:
    """Whether the rule is specific. A range that includes public addresses is an open policy."""
    if rule.network is None or rule.network.num_addresses == 1:
        return bool(rule.pattern or rule.network)
    outer = (*addresses.REFUSED, *(each for each in operator.allow_ranges if each.prefixlen))
    return any(addresses.lies_within(rule.network, each) for each in outer)


def _require_allow(rule: Rule, what: str) -> Rule:
    if rule.allow:
        return rule
    if rule.pattern or rule.network:
        message = f"{what} is denied by the rule {rule.label} ({rule.pattern or rule.network})"
        raise DeniedError("deny_rule", message, rule.label)
    message = f"{what} is denied by {rule.label}: no rule of the sandbox's network policy allows it"
    raise DeniedError("not_allowed", message, rule.label)
