"""Organizations, their limits and their keys. Times are seconds since the epoch."""

from dataclasses import dataclass

KEY_PREFIX = "sbk_"
_E2B_KEY_PREFIX = "e2b_"


@dataclass(frozen=True)
class OrganizationLimits:
    """An organization's quotas and rate limit. None means no limit."""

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
    limits: OrganizationLimits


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
    """The organization and the permissions behind an API key."""

    organization: Organization
    admin: bool
    key_id: str


def key_for_e2b(key: str) -> str:
    """Respell an API key with E2B's prefix, which some of its SDKs insist on."""
    return _E2B_KEY_PREFIX + key.removeprefix(KEY_PREFIX)


def key_from_e2b(key: str) -> str:
    if key.startswith(_E2B_KEY_PREFIX):
        return KEY_PREFIX + key.removeprefix(_E2B_KEY_PREFIX)
    return key
