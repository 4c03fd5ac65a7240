"""A network policy as users write it. `rules.py` turns it into what the gateway enforces."""

import hashlib
import ipaddress
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from spacebox.model.network import hostnames
from spacebox.model.network.addresses import Network

MAX_DESTINATIONS = 1000
MAX_BINDINGS = 64
MAX_HEADER_RULES = 100
MAX_HEADER_PARTS = 256
MAX_NAME_SERVERS = 10
WEB_PORTS = (80, 443)
HOP_BY_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te",
    "proxy-connection", "trailer", "transfer-encoding", "upgrade", "http2-settings",
})  # fmt: skip

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,128}")
_UNSAFE_IN_PREFIX = re.compile(r"[^!-~]|[\\?#%;*]|//|/\.\.?(/|$)")
# Headers that usually carry credentials. Servers may store or display any other header.
_CREDENTIAL_HEADER = re.compile(
    r"(?!.*-meta-|idempotency).*(auth|key|token|secret|cookie|pass|credential)"
)


def _token(fold: Callable[[str], str]) -> AfterValidator:
    def check(text: str) -> str:
        if not _TOKEN.fullmatch(text):
            raise ValueError("it must be one word of 1 to 128 letters, digits or dashes")
        return fold(text)

    return AfterValidator(check)


def _header_name(name: str) -> str:
    reserved = name in ("host", "content-length", "space-credential") or name.startswith("x-space-")
    if reserved or name in HOP_BY_HOP:
        raise ValueError("this header can't carry a credential")
    return name


def suggests_credential(header_name: str) -> bool:
    return bool(_CREDENTIAL_HEADER.match(header_name.lower()[:128]))


def _header_value(value: str) -> str:
    if not re.fullmatch(r"[!-~]([ -~]{0,8190}[!-~])?", value):
        raise ValueError("it must be 1 to 8192 printable ASCII characters, with no space at an end")
    return value


def is_path_prefix(text: str) -> bool:
    return text.startswith("/") and len(text) <= 2048 and not _UNSAFE_IN_PREFIX.search(text)


def _path_prefix(text: str) -> str:
    if not is_path_prefix(text):
        raise ValueError(
            "it must start with /, and be up to 2048 visible ASCII characters with no "
            r"\ ? # % ; *, // or dot segment"
        )
    return text


def _domain(text: str) -> str:
    if "*" in text:
        raise ValueError("it must be one exact name; a pattern is a wildcard_domain")
    return hostnames.canonical_name(text)


def _wildcard(text: str) -> str:
    if not text.startswith("*."):
        raise ValueError("it must look like *.example.com")
    return hostnames.canonical_pattern(text)


def _ip(text: str) -> str:
    if "%" in text or (address := hostnames.as_address(text)) is None:
        raise ValueError("it must be an IPv4 or IPv6 address")
    return str(address)


def _cidr(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text.replace("%", " ")))
    except ValueError:
        raise ValueError("it must be a range such as 192.0.2.0/24, with no host bits set") from None


Name = Annotated[str, AfterValidator(_domain)]
Pattern = Annotated[str, AfterValidator(hostnames.canonical_pattern)]
Ip = Annotated[str, AfterValidator(_ip)]
Port = Annotated[int, Field(ge=1, le=65535)]
Methods = Annotated[list[Annotated[str, _token(str.upper)]], Field(min_length=1, max_length=32)]
PathPrefix = Annotated[str, AfterValidator(_path_prefix)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}$")]
SecretValue = Annotated[str, AfterValidator(_header_value), Field(repr=False)]
ReferenceId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]


class _StrictModel(BaseModel):
    # A misspelt field in a policy must never pass for an absent one.
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Destination(_StrictModel):
    ip: Ip | None = None
    cidr: Annotated[str, AfterValidator(_cidr)] | None = None
    domain: Name | None = None
    wildcard_domain: Annotated[str, AfterValidator(_wildcard)] | None = None
    profile: Label | None = None
    ports: Annotated[list[Port], Field(min_length=1, max_length=64)] | None = None
    protocol: Literal["http", "tcp"] | None = None
    methods: Methods | None = None
    path_prefix: PathPrefix | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        hosts = (self.ip, self.cidr, self.domain, self.wildcard_domain, self.profile)
        if sum(map(bool, hosts)) != 1:
            raise ValueError("it needs exactly one of ip, cidr, domain, wildcard_domain, profile")
        if self.profile and (self.ports or self.protocol or self.conditional):
            raise ValueError("a profile takes no other field")
        if self.protocol == "tcp" and (self.conditional or (self.pattern and not self.ports)):
            raise ValueError('protocol "tcp" needs ports, and takes no methods or path_prefix')
        return self

    @property
    def pattern(self) -> str | None:
        return self.domain or self.wildcard_domain

    @property
    def network(self) -> Network | None:
        return ipaddress.ip_network(text) if (text := self.ip or self.cidr) else None

    @property
    def conditional(self) -> bool:
        """Whether applying it requires inspecting each request."""
        return bool(self.methods or self.path_prefix)

    def overlaps(self, other: "Destination") -> bool:
        if self.ports and other.ports and not set(self.ports) & set(other.ports):
            return False
        if self.pattern and other.pattern:
            pairs = ((self.pattern, other.pattern), (other.pattern, self.pattern))
            return any(hostnames.matches(*pair) for pair in pairs)
        ours, theirs = self.network, other.network
        return bool(ours and theirs and (ours[0] in theirs or theirs[0] in ours))


Destinations = Annotated[list[Destination], Field(max_length=MAX_DESTINATIONS)]


class Egress(_StrictModel):
    default_action: Literal["allow", "deny"]
    allow: Destinations = []
    deny: Destinations = []
    allow_beats_deny: bool = False
    # Allowed on every port, if any name is. The gateway still answers their port 53 itself.
    name_servers: Annotated[list[Ip], Field(max_length=MAX_NAME_SERVERS)] | None = None

    @model_validator(mode="after")
    def _overrides_only_addresses(self) -> Self:
        if self.allow_beats_deny and any(each.pattern or each.conditional for each in self.deny):
            raise ValueError("with allow_beats_deny, a denial takes no name, method or path")
        return self

    @property
    def allows_a_name(self) -> bool:
        return any(each.pattern for each in self.allow)


class CredentialDestination(_StrictModel):
    exact_host: Name
    port: Port = 443
    path_prefix: PathPrefix | None = None


HeaderName = Annotated[str, _token(str.lower), AfterValidator(_header_name)]


class HeaderBinding(_StrictModel):
    header_name: HeaderName
    credential_reference_id: ReferenceId
    value_prefix: Annotated[str, Field(pattern=r"^[!-~][ -~]{0,63}$")] | None = None


class PlaceholderBinding(_StrictModel):
    env_name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]
    credential_reference_id: ReferenceId
    # Unset, it is replaced in the headers whose names suggest a credential.
    header_names: Annotated[list[HeaderName], Field(min_length=1, max_length=16)] | None = None


class CredentialRule(_StrictModel):
    rule_id: Label
    destination: CredentialDestination
    credential_header_bindings: Annotated[list[HeaderBinding], Field(max_length=16)] = []
    credential_placeholder_bindings: Annotated[list[PlaceholderBinding], Field(max_length=16)] = []
    supported_http_methods: Methods | None = None
    require_credential: bool = False

    @model_validator(mode="after")
    def _binds_each_once(self) -> Self:
        headers = [binding.header_name for binding in self.credential_header_bindings]
        variables = [binding.env_name for binding in self.credential_placeholder_bindings]
        if not headers and not variables:
            raise ValueError(
                "it needs credential_header_bindings or credential_placeholder_bindings"
            )
        if len(set(headers)) < len(headers) or len(set(variables)) < len(variables):
            raise ValueError("it binds one header or variable twice")
        return self

    @property
    def reference_ids(self) -> list[str]:
        bindings = self.credential_header_bindings, self.credential_placeholder_bindings
        return [binding.credential_reference_id for each in bindings for binding in each]


class HeaderPart(_StrictModel):
    credential_reference_id: ReferenceId
    # Whether it is masked in responses. Masking a value such as `application/json` would damage
    # them.
    masked: bool = True


class HeaderRule(_StrictModel):
    """Sets headers in HTTPS requests to port 443. Each value is its parts, joined."""

    host: Pattern
    headers: Annotated[dict[HeaderName, list[HeaderPart]], Field(max_length=32)] = {}

    @model_validator(mode="after")
    def _leaves_responses_searchable(self) -> Self:
        if "accept-encoding" in self.headers:
            raise ValueError("accept-encoding is the gateway's to set")
        return self

    @property
    def parts(self) -> list[HeaderPart]:
        return [part for value in self.headers.values() for part in value]

    @property
    def reference_ids(self) -> list[str]:
        return [part.credential_reference_id for part in self.parts]


class SocksProxy(_StrictModel):
    host: Annotated[str, AfterValidator(hostnames.canonical_host)]
    port: Port
    username_reference_id: ReferenceId | None = None
    password_reference_id: ReferenceId | None = None

    @model_validator(mode="after")
    def _has_a_user(self) -> Self:
        if self.password_reference_id and not self.username_reference_id:
            raise ValueError("a password needs a username")
        return self

    @property
    def reference_ids(self) -> list[str]:
        return [each for each in (self.username_reference_id, self.password_reference_id) if each]


class NetworkPolicy(_StrictModel):
    version: Literal["v1"] = "v1"
    egress: Egress
    # Unset, TLS is terminated where the policy restricts names or injects credentials.
    tls_interception: Literal["on", "off"] | None = None
    tls_interception_exemptions: Annotated[list[Destination], Field(max_length=100)] = []
    network_credential_rules: Annotated[list[CredentialRule], Field(max_length=MAX_BINDINGS)] = []
    header_rules: Annotated[list[HeaderRule], Field(max_length=MAX_HEADER_RULES)] = []
    egress_proxy: SocksProxy | None = None

    @model_validator(mode="after")
    def _can_be_enforced(self) -> Self:
        ids = [rule.rule_id for rule in self.network_credential_rules]
        if len(set(ids)) < len(ids):
            raise ValueError("two of network_credential_rules have the same rule_id")
        if sum(len(rule.reference_ids) for rule in self.network_credential_rules) > MAX_BINDINGS:
            raise ValueError(f"network_credential_rules may hold {MAX_BINDINGS} bindings in all")
        if len({rule.host for rule in self.header_rules}) < len(self.header_rules):
            raise ValueError("two of header_rules have the same host")
        if sum(len(rule.parts) for rule in self.header_rules) > MAX_HEADER_PARTS:
            raise ValueError(f"header_rules may hold {MAX_HEADER_PARTS} parts in all")
        exemptions = self.tls_interception_exemptions
        if any(each.conditional for each in exemptions):
            raise ValueError("tls_interception_exemptions take no methods or path_prefix")
        for field, destination in self._needing_interception().items():
            if self.tls_interception == "off" or any(map(destination.overlaps, exemptions)):
                raise ValueError(f"{field} needs TLS interception, which is off for its host")
        return self

    def _needing_interception(self) -> dict[str, Destination]:
        found = {
            f"egress.{side}[{index}]": each
            for side, destinations in (("allow", self.egress.allow), ("deny", self.egress.deny))
            for index, each in enumerate(destinations)
            if each.conditional
        }
        for index, rule in enumerate(self.network_credential_rules):
            host, port = rule.destination.exact_host, rule.destination.port
            found[f"network_credential_rules[{index}]"] = Destination(domain=host, ports=[port])
        for index, each in enumerate(self.header_rules):
            if each.headers:
                kind = "wildcard_domain" if each.host.startswith("*") else "domain"
                where = {kind: each.host, "ports": [443]}
                found[f"header_rules[{index}]"] = Destination.model_validate(where)
        return found

    @property
    def allows_anything(self) -> bool:
        return self.egress.default_action == "allow" or bool(self.egress.allow)

    @property
    def reference_ids(self) -> set[str]:
        found = {each for rule in self.network_credential_rules for each in rule.reference_ids}
        found |= {each for rule in self.header_rules for each in rule.reference_ids}
        return found.union(self.egress_proxy.reference_ids if self.egress_proxy else ())

    def as_json(self) -> dict[str, Any]:
        """Return the fields that were set, and those that SPACE's API always includes."""
        fields = self.model_dump(exclude_defaults=True)
        fields["egress"] = {"default_action": "", "allow": [], "deny": []} | fields["egress"]
        for rule in fields.get("network_credential_rules", []):
            rule["destination"].setdefault("port", 443)
        return {"version": self.version, **fields}

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_json()).encode()).hexdigest()[:32]


DENY_ALL = NetworkPolicy(egress=Egress(default_action="deny"))
