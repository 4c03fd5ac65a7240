"""Audit events, and the actors that cause them."""

from dataclasses import dataclass
from typing import Any, Literal

# A "visitor" came to a preview URL, and "host" is a command that opened the database itself.
ActorKind = Literal[
    "key",
    "sandbox_token",
    "session_token",
    "volume_token",
    "visitor",
    "host",
    "server",
    "node",
    "gateway",
]


@dataclass(frozen=True)
class Actor:
    kind: ActorKind
    key_id: str | None = None
    request_id: str | None = None


SERVER = Actor("server")


@dataclass(frozen=True)
class AuditEvent:
    id: str
    organization_id: str
    time: float
    action: str
    actor: ActorKind
    key_id: str | None
    request_id: str | None
    sandbox_id: str | None
    # The id or name of the resource that was changed or created.
    target: str | None
    details: dict[str, Any]


@dataclass(frozen=True)
class AuditFilter:
    # A whole action such as "sandbox.create", or its prefix "sandbox".
    action: str | None = None
    actor: ActorKind | None = None
    key_id: str | None = None
    sandbox_id: str | None = None
    target: str | None = None
    since: float | None = None
    until: float | None = None


@dataclass(frozen=True)
class CredentialUse:
    """A running total of requests that used a credential. Reporting it twice is harmless."""

    # Identifies the counter. Each run of a sandbox has its own.
    tally: str
    organization_id: str
    # A sandbox's id, or a build's.
    user_id: str
    credential_id: str
    # The host as the policy spells it, never as the guest did.
    host: str
    requests: int
    first_at: float
    last_at: float
