"""The server's settings. `docs/configuration.md` lists them for operators."""

import ipaddress
import json
import re
from typing import Annotated, Literal, Self, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyAddress,
    IPvAnyNetwork,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spacebox.config import normalize, units
from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import hostnames, shorthand
from spacebox.model.network.policy import Destination, Label, Name
from spacebox.model.sandbox.lifecycle import Action
from spacebox.model.sandbox.lifetime import IdlePolicy, IdleStage, Lifetime
from spacebox.model.sandbox.spec import MAX_MOUNT_MIB, MIN_DISK_MIB, MIN_MEMORY_MIB, Shape
from spacebox.model.templates import references

_REQUIRED_BY_ROLE = {
    "all": (),
    "api": ("database_url", "storage_url", "cluster_key_file", "secret_key_file"),
    "node": ("cluster_join", "storage_url", "cluster_key_file"),
}

# Images are built from Debian's archive and checked with its keys, so no other name can work.
_DEBIAN_RELEASES = ("bullseye", "bookworm", "trixie", "forky", "duke", "sid")
_DEBIAN_ALIASES = ("oldoldstable", "oldstable", "stable", "testing", "unstable")

_NUMBER = re.compile(r"[-+]?[0-9._]+(e[-+]?[0-9]+)?", re.IGNORECASE)

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SecondsOrNever = Annotated[float, Field(ge=0, le=1e10, allow_inf_nan=False)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _endpoint(text: str) -> str:
    text = normalize.without_scheme(text).lower()
    hostnames.split_endpoint(text)
    return text


Endpoint = Annotated[str, AfterValidator(_endpoint)]


def _profile_entry(value: object) -> object:
    if isinstance(value, str | dict):
        value = shorthand.destination(normalize.policy(value))
    if isinstance(value, dict) and "profile" in value:
        raise ValueError("a profile can't name another")
    return value


def _token(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[!-~]{16,256}", text):
        raise ValueError("must be 16 to 256 characters with no spaces; try openssl rand -hex 32")
    return text


def _suite(text: str) -> str:
    if text not in _DEBIAN_RELEASES + _DEBIAN_ALIASES:
        raise ValueError("must be a release of Debian, such as bookworm or trixie, on any host")
    return text


def _mirror(text: str) -> str:
    host, port = hostnames.split_authority(normalize.without_scheme(text))
    return hostnames.join_authority(hostnames.canonical_name(host), port)


def _registry(text: str) -> str:
    host, port = hostnames.split_authority(normalize.without_scheme(text))
    return hostnames.join_authority(hostnames.canonical_host(host), port)


def _mirrored(text: str) -> str:
    return references.canonical_registry(_registry(text))


def _registry_mirror(text: str) -> str:
    """HOST[:PORT], and perhaps a path under which the mirror keeps its repositories."""
    host, _, path = text.split("://")[-1].partition("/")
    mirror = f"{_registry(host)}/{path}".rstrip("/")
    try:
        references.parse(f"{mirror}/image")
    except InvalidRequestError:
        raise ValueError("a mirror is HOST, HOST:PORT, or either with a /path") from None
    return mirror


def _resolver(text: str) -> str:
    host, port = (text, None) if hostnames.as_address(text) else hostnames.split_authority(text)
    if not hostnames.as_address(host):
        raise ValueError("a resolver must be ADDRESS or ADDRESS:PORT")
    return hostnames.join_authority(host, port or 53)


def _host(value: object) -> object:
    return normalize.without_scheme(value.strip()) if isinstance(value, str) else value


def _collection(value: object, *, is_list: bool) -> object:
    """Parse a list or table given as text: JSON, or for a list, comma-separated items."""
    if not isinstance(value, str):
        return value
    if is_list and not value.startswith(("[", "{")):
        return [part.strip() for part in value.split(",")] if value else []
    try:
        return normalize.stripped(json.loads(value))
    except ValueError:
        raise ValueError('must be JSON, such as ["a", "b"] or {"a": "b"}') from None


Host = Annotated[Name, BeforeValidator(_host)]
Addresses = Annotated[list[IPvAnyAddress], BeforeValidator(_as_list), Field(min_length=1)]
RegistryMirrors = Annotated[
    list[Annotated[str, AfterValidator(_registry_mirror)]], BeforeValidator(_as_list)
]
Profile = list[Annotated[Destination, BeforeValidator(_profile_entry)]]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    tls_cert_file: str | None = None
    tls_key_file: str | None = None
    listen: Endpoint = "127.0.0.1:8080"
    role: Literal["all", "api", "node"] = "all"
    database_url: Annotated[str | None, Field(repr=False)] = None
    storage_url: str | None = None
    cluster_key_file: str | None = None
    cluster_listen: Endpoint = "0.0.0.0:7070"
    cluster_advertise: Endpoint | None = None
    cluster_join: list[Endpoint] = []
    node_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,252}$")] | None = None
    lease_seconds: Annotated[float, Field(ge=2, le=3600)] = 30
    memory_overcommit: Annotated[float, Field(gt=0, le=100)] = 1
    cpu_overcommit: Annotated[float, Field(gt=0, le=1000)] = 16
    node_cache_mib: Count = 51200

    allow_new_database: bool = False
    allow_emulation: bool = False
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    runtime: Literal["auto", "firecracker", "qemu"] = "auto"
    firecracker: str | None = None
    firecracker_releases: str = (
        "https://github.com/firecracker-microvm/firecracker/releases/download"
    )
    debian_suite: Annotated[str, AfterValidator(_suite)] | None = None
    guest_kernel: str | None = None
    guest_kernel_modules: str | None = None

    default_vcpu: Count = 1
    default_memory_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] = 512
    default_disk_mib: Annotated[int, Field(ge=MIN_DISK_MIB)] = 4096
    max_vcpu: Annotated[int, Field(ge=1, le=32)] = 32  # Firecracker's limit.
    max_memory_mib: Count = 8192
    max_disk_mib: Count = 131072
    default_volume_mib: Annotated[int, Field(ge=MIN_DISK_MIB, le=MAX_MOUNT_MIB)] = 10240

    max_sandboxes: Count = 1000
    max_waiting_creates: Annotated[int, Field(ge=0)] = 2000
    capacity_memory_mib: Count | None = None
    min_free_disk_mib: Annotated[int, Field(ge=0)] = 2048
    max_base_snapshots: Count = 16
    max_snapshots: Count = 1000
    warm_pool_size: Annotated[int, Field(ge=0, le=1000)] = 2
    default_idle_timeout_seconds: SecondsOrNever = 6 * 3600
    default_max_lifetime_seconds: SecondsOrNever = 24 * 3600
    default_suspended_expiry_seconds: SecondsOrNever = 0
    disk_mib_per_second: Count = 500
    disk_iops: Count = 20000

    output_cap_mib: Count = 64
    reader_stall_seconds: Seconds = 10
    agent_timeout_seconds: Seconds = 60
    boot_timeout_seconds: Seconds = 180
    trial_boot_timeout_seconds: Seconds = 15
    ephemeral_grace_seconds: Seconds = 5
    idle_exit_seconds: Seconds = 300

    metrics_token: Annotated[str | None, Field(repr=False), AfterValidator(_token)] = None
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["info", "warning", "error"] = "info"
    log_file_mib: Annotated[float, Field(ge=0.01, le=1e6)] = 16
    audit_retention_seconds: SecondsOrNever = 90 * 24 * 3600

    # A VMM's uid is this plus a pid (up to 2**22). It must be unused, and below 2**32 - 1.
    jail_uid_base: Annotated[int, Field(ge=2**16, le=2**32 - 2**22 - 2)] = 0x7000_0000

    egress_allow_ranges: list[IPvAnyNetwork] = []
    egress_hosts: dict[Host, Addresses] = {}
    egress_mirrors: list[Annotated[str, AfterValidator(_mirror)]] = []
    egress_resolvers: list[Annotated[str, AfterValidator(_resolver)]] = []
    egress_profiles: dict[Label, Profile] = {}
    egress_synthetic_range: ipaddress.IPv4Network = ipaddress.IPv4Network("198.18.0.0/15")
    egress_max_connections: Count = 512
    egress_max_names: Annotated[int, Field(ge=4, le=32768)] = 4096
    egress_mib_per_second: Count = 125
    gateway_memory_mib: Annotated[int, Field(ge=128)] = 4096
    secret_key_file: str | None = None

    preview_domain: Host = "localhost"
    preview_https: bool = False

    max_builds: Count = 2
    build_timeout_seconds: Seconds = 4 * 3600
    build_vcpu: Count = 1
    build_memory_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] = 2048
    build_disk_mib: Annotated[int, Field(ge=MIN_DISK_MIB)] = 32768
    build_cache_mib: Count = 20480
    max_image_mib: Count = 32768
    max_image_entries: Count = 2_000_000
    private_registries: list[Annotated[str, AfterValidator(_registry)]] = []
    insecure_registries: list[Annotated[str, AfterValidator(_registry)]] = []
    registry_mirrors: dict[Annotated[str, AfterValidator(_mirrored)], RegistryMirrors] = {}
    image_cache_mib: Count = 51200
    image_check_seconds: SecondsOrNever = 60
    max_pulls: Count = 4

    @field_validator("*", mode="before")
    @classmethod
    def _normalize(cls, value: object, info: ValidationInfo) -> object:
        name, value = str(info.field_name), normalize.stripped(value)
        kind = cls.model_fields[name].annotation
        if get_origin(kind) in (list, dict):
            return _collection(value, is_list=get_origin(kind) is list)
        if isinstance(value, bool) and kind is not bool:  # Pydantic would read it as 1 or 0.
            raise ValueError("it is not a switch, so it can't be true or false")
        if not isinstance(value, str) or _NUMBER.fullmatch(value):
            return value
        if name.endswith(("_mib", "_mib_per_second")):
            return units.mebibytes(value) if kind is float else units.whole_mebibytes(value)
        if name.endswith("_seconds"):
            return units.seconds(value)
        is_https = name == "listen" and value.lower().startswith("https:")
        if is_https and not info.data.get("tls_cert_file"):
            raise ValueError("https needs tls_cert_file")
        return value.lower() if get_origin(kind) is Literal or name == "debian_suite" else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name in ("vcpu", "memory_mib", "disk_mib"):
            if getattr(self, f"default_{name}") > getattr(self, f"max_{name}"):
                raise ValueError(f"default_{name} is above max_{name}")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file")
        if self.guest_kernel_modules and not self.guest_kernel:
            raise ValueError("guest_kernel_modules needs guest_kernel")
        if self.egress_synthetic_range.num_addresses <= self.egress_max_names + 2:
            raise ValueError("egress_synthetic_range is too small for egress_max_names")
        return self

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if missing := [name for name in _REQUIRED_BY_ROLE[self.role] if not getattr(self, name)]:
            variables = ", ".join(f"SPACEBOX_{name.upper()}" for name in missing)
            raise ValueError(f"the role {self.role} needs {variables}")
        if self.role == "all" and self.storage_url:
            raise ValueError("storage_url is for the roles api and node; choose one with --role")
        return self

    @property
    def default_shape(self) -> Shape:
        return Shape(self.default_vcpu, self.default_memory_mib, self.default_disk_mib)

    @property
    def max_shape(self) -> Shape:
        return Shape(self.max_vcpu, self.max_memory_mib, self.max_disk_mib)

    @property
    def default_lifetime(self) -> Lifetime:
        idle = self.default_idle_timeout_seconds
        return Lifetime(
            IdlePolicy((IdleStage("access_idle", idle, Action.SUSPEND),) if idle else ()),
            max_lifetime=self.default_max_lifetime_seconds or None,
            suspended_expiry=self.default_suspended_expiry_seconds or None,
        )

    @property
    def preview_scheme(self) -> str:
        return "https" if self.preview_https or self.tls_cert_file else "http"

    @property
    def address(self) -> tuple[str, int]:
        return hostnames.split_endpoint(self.listen)

    @property
    def listens_on_loopback(self) -> bool:
        return hostnames.is_loopback(self.address[0])
