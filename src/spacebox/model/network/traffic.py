"""What the gateway records of a sandbox's traffic."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["allowed", "denied", "failed"]
# "tls" was passed through by its SNI, and "https" was terminated.
TrafficKind = Literal["dns", "tcp", "tls", "http", "https"]


@dataclass(frozen=True)
class EgressEvent:
    """One decision. For DNS, `method` is the type of the query. `path` holds no query string."""

    sequence: int
    time: float
    verdict: Verdict
    protocol: TrafficKind
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None
    rule: str | None = None
    reason: str | None = None
    message: str | None = None
    # The ids of the credential rules that were applied.
    credentials: tuple[str, ...] = ()


@dataclass(frozen=True)
class Contact:
    """A summary of the events of one kind for one destination. It is kept longer than they are."""

    verdict: Verdict
    protocol: TrafficKind
    host: str
    port: int | None
    reason: str | None
    # The narrowest methods and prefix that match every request. None means any.
    methods: tuple[str, ...] | None
    path_prefix: str | None
    message: str | None


@dataclass(frozen=True)
class Contacts:
    contacts: list[Contact]
    # False once there were more destinations than are kept.
    complete: bool


@dataclass
class Counters:
    """Totals since the sandbox or the gateway last started."""

    tcp_active_connections: int = 0
    tcp_total_connections: int = 0
    tcp_denied_connections: int = 0
    bytes_forwarded: int = 0
