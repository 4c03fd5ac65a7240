"""Organizations, their limits and their keys. Times are seconds since the epoch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """None is no limit."""

    sandboxes: int | None = None
    vcpu: int | None = None
    memory_mib: int | None = None
    storage_mib: int | None = None
    requests_per_second: float | None = None
    burst: int | None = None


@dataclass(frozen=True)
class Organization:
    id: str
    name: str
    created_at: float
    limits: Limits


@dataclass(frozen=True)
class ApiKey:
    id: str
    organization: str
    name: str
    admin: bool
    created_at: float
    revoked_at: float | None


@dataclass(frozen=True)
class Caller:
    """Whose a key is, and what it may do."""

    organization: Organization
    admin: bool
    key_id: str
