"""Operations: the lifecycle requests that control has accepted."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spacebox.model.sandbox.lifecycle import Action

OperationState = Literal["queued", "running", "succeeded", "failed"]


@dataclass(frozen=True)
class IdempotencyKey:
    """Identifies a request that must take effect only once, however often it is sent."""

    key: str
    fingerprint: str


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
    runner: str | None = None
    attempt: int = 0

    @property
    def done(self) -> bool:
        return self.completed_at is not None


@dataclass(frozen=True)
class OperationEvent:
    operation_id: str
    sequence: int
    type: str
    created_at: float
