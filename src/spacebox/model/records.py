"""What control remembers, as the store returns it. Times are seconds since the epoch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spacebox.model.lifecycle import Action, State
from spacebox.model.lifetime import Clocks, Lifetime
from spacebox.model.values import Boot, Command, Metadata, PoolSpec, SandboxSpec, Shape

OperationState = Literal["queued", "running", "succeeded", "failed"]
SnapshotKind = Literal["manual", "periodic", "fork"]


@dataclass(frozen=True)
class Operation:
    id: str
    organization_id: str
    sandbox_id: str
    position: int
    action: Action
    state: OperationState
    created_at: float
    started_at: float | None = None
    completed_at: float | None = None
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return self.completed_at is not None


@dataclass(frozen=True)
class OperationEvent:
    operation_id: str
    sequence: int
    type: str
    created_at: float


@dataclass(frozen=True)
class Sandbox:
    spec: SandboxSpec
    organization_id: str
    name: str | None
    metadata: Metadata
    # The parts of the shape that were asked for; the rest came from the defaults.
    requested: dict[str, int]
    ephemeral: bool
    created_at: float
    updated_at: float
    lifetime: Lifetime
    clocks: Clocks
    state: State = State.CREATING
    failure: str | None = None
    boot: Boot | None = None

    @property
    def id(self) -> str:
        return self.spec.id


@dataclass(frozen=True)
class Session:
    id: str
    sandbox_id: str
    command: Command
    started: bool
    created_at: float
    updated_at: float


@dataclass(frozen=True)
class Credential:
    """All of a stored secret but its value."""

    id: str
    organization_id: str
    request_id: str
    hosts: list[str] | None
    ephemeral: bool
    created_at: float
    updated_at: float


@dataclass(frozen=True)
class Snapshot:
    id: str
    organization_id: str
    sandbox_id: str
    kind: SnapshotKind
    label: str | None
    template: str
    template_digest: str | None
    shape: Shape
    created_at: float
    state: Literal["creating", "ready", "failed", "deleting"] = "creating"
    has_memory: bool = True
    size_bytes: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Heritage:
    """What a sandbox that starts from a snapshot gets beside its memory and disk."""

    network_policy: dict[str, Any]
    sessions: list[Session]


@dataclass(frozen=True)
class Pool:
    id: str
    spec: PoolSpec
    enabled: bool = True
    # Set for one that follows demand.
    retain_releases: int | None = None
