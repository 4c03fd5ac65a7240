"""Operations: the lifecycle requests that control has accepted."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from spacebox.model.sandbox.lifecycle import Action

OperationState = Literal["queued", "running", "succeeded", "failed"]
# Why the server started an operation that no user asked for.
Trigger = Literal["timer", "failed_suspend", "use", "drain"]


@dataclass(frozen=True)
class IdempotencyKey:
    """Identifies a request that must take effect only once, however often it is sent."""

    key: str
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """An operation's payload. It is stored as JSON, so give each new field a default."""

    trigger: Trigger | None = None
    # Set when it is claimed, so that a suspend that fails can leave the sandbox paused again.
    was_paused: bool = False


@dataclass(frozen=True, kw_only=True)
class SnapshotArguments(Arguments):
    snapshot_id: str


@dataclass(frozen=True, kw_only=True)
class CheckpointArguments(SnapshotArguments):
    memory: bool = True
    # How many of the sandbox's periodic snapshots to keep afterwards.
    keep: int | None = None


@dataclass(frozen=True, kw_only=True)
class ForkArguments(SnapshotArguments):
    sandbox_ids: list[str]


@dataclass(frozen=True, kw_only=True)
class RollbackArguments(SnapshotArguments):
    wake: bool


@dataclass(frozen=True, kw_only=True)
class UpdateArguments(Arguments):
    # The fields of the shape that were asked for: empty if only a volume grows, None otherwise.
    resized: list[str] | None = None


# Every other action takes plain `Arguments`.
ARGUMENT_TYPES: dict[Action, type[Arguments]] = {
    Action.CHECKPOINT: CheckpointArguments,
    Action.FORK: ForkArguments,
    Action.ROLLBACK: RollbackArguments,
    Action.UPDATE: UpdateArguments,
}
NO_ARGUMENTS = Arguments()

A = TypeVar("A", bound=Arguments)


@dataclass(frozen=True, kw_only=True)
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
    arguments: Arguments = NO_ARGUMENTS
    runner: str | None = None
    attempt: int = 0

    @property
    def done(self) -> bool:
        return self.completed_at is not None

    @property
    def target_id(self) -> str:
        """For an operation on a volume, `sandbox_id` has that volume's id."""
        return self.sandbox_id

    def arguments_as(self, kind: type[A]) -> A:
        """For a caller that knows which action this is."""
        assert isinstance(self.arguments, kind)
        return self.arguments


@dataclass(frozen=True)
class OperationEvent:
    operation_id: str
    sequence: int
    type: str
    created_at: float
