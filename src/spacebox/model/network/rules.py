"""A policy as the gateway enforces it: one ordered list, in which the first match wins."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

from spacebox.model.network import hostnames
from spacebox.model.network.addresses import Network
from spacebox.model.network.policy import (
    WEB_PORTS,
    CredentialRule,
    Destination,
    HeaderRule,
    NetworkPolicy,
    SocksProxy,
)


@dataclass(frozen=True)
class Rule:
    """With neither `pattern` nor `network` it covers every host. An empty tuple means any."""

    allow: bool
    label: str
    pattern: str | None = None
    network: Network | None = None
    ports: tuple[int, ...] = ()
    # None means HTTP on the web's ports, and raw TCP on the others.
    protocol: Literal["http", "tcp"] | None = None
    methods: tuple[str, ...] = ()
    path_prefix: str | None = None

    @property
    def conditional(self) -> bool:
        return bool(self.methods or self.path_prefix)

    def covers_host(self, host: str, address: hostnames.Address | None) -> bool:
        """`address` is `host` parsed, if it is not a name."""
        if self.pattern:
            return address is None and hostnames.matches(self.pattern, host)
        return self.network is None or (address is not None and address in self.network)

    def covers_port(self, port: int) -> bool:
        return not self.ports or port in self.ports


@dataclass(frozen=True)
class Ruleset:
    # The last rule matches everything.
    rules: tuple[Rule, ...]
    # Whether names matter. If not, the guest gets real DNS answers and untouched connections.
    restricting: bool
    intercept: bool
    exemptions: tuple[Rule, ...] = ()
    credentials: tuple[CredentialRule, ...] = ()
    # The most specific host comes first.
    header_rules: tuple[HeaderRule, ...] = ()
    proxy: SocksProxy | None = None
    # Registry hosts that an image pull may reach even at refused addresses. No policy can set this.
    # A port of None means the web's ports.
    registries: tuple[tuple[str, int | None], ...] = ()

    def header_rule_for(self, host: str) -> HeaderRule | None:
        """Return the most specific matching rule. One with no headers still hides the others."""
        closest = next(
            (each for each in self.header_rules if hostnames.matches(each.host, host)), None
        )
        return closest if closest and closest.headers else None

    def opens_registry(self, host: str, port: int) -> bool:
        listed = self.registries
        return (host, port) in listed or (port in WEB_PORTS and (host, None) in listed)

    @property
    def placeholders(self) -> dict[str, str]:
        """The guest's environment variables that stand for secrets."""
        return {
            binding.env_name: placeholder_for(binding.env_name)
            for rule in self.credentials
            for binding in rule.credential_placeholder_bindings
        }


@dataclass(frozen=True)
class EgressConfig:
    """All that one sandbox may do on the network. It is never written to a disk."""

    ruleset: Ruleset
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    # When it was read from the database. If two race to a node, the later one wins.
    as_of: float = field(default=0, compare=False)
    # For the audit trail: the secrets' owner, and the sandbox or build that uses them.
    organization_id: str = ""
    user_id: str = ""


def placeholder_for(env_name: str) -> str:
    """Derive a placeholder from the name alone, so that rotating a secret needs no restart."""
    return f"spacebox-placeholder-{hashlib.sha256(env_name.encode()).hexdigest()[:24]}"


def compile_policy(policy: NetworkPolicy) -> Ruleset:
    """Compile a policy whose profiles have already been expanded."""
    egress = policy.egress
    denials = [_rule(False, f"egress.deny[{n}]", each) for n, each in enumerate(egress.deny)]
    allowances = [_rule(True, f"egress.allow[{n}]", each) for n, each in enumerate(egress.allow)]
    if egress.allows_a_name:
        allowances += [
            _rule(True, f"egress.name_servers[{n}]", Destination(ip=each, protocol="tcp"))
            for n, each in enumerate(egress.name_servers or ())
        ]
    ordered = allowances + denials if egress.allow_beats_deny else denials + allowances
    default = Rule(egress.default_action == "allow", "egress.default_action")
    by_name = any(rule.pattern or rule.conditional for rule in denials)
    return Ruleset(
        rules=(*ordered, default),
        restricting=by_name or not default.allow or policy.tls_interception == "on",
        intercept=policy.tls_interception != "off",
        exemptions=tuple(_rule(False, "", each) for each in policy.tls_interception_exemptions),
        credentials=tuple(policy.network_credential_rules),
        header_rules=tuple(
            sorted(policy.header_rules, key=lambda each: (each.host[0] == "*", -len(each.host)))
        ),
        proxy=policy.egress_proxy,
    )


def _rule(allow: bool, label: str, destination: Destination) -> Rule:
    assert not destination.profile
    web = bool(destination.pattern or destination.conditional or destination.protocol == "http")
    web_ports = WEB_PORTS if web and allow else ()  # A denial with no ports is for every port.
    return Rule(
        allow=allow,
        label=label,
        pattern=destination.pattern,
        network=destination.network,
        ports=tuple(destination.ports or web_ports),
        protocol=destination.protocol or ("http" if web else None),
        methods=tuple(destination.methods or ()),
        path_prefix=destination.path_prefix,
    )
