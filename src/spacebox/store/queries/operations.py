"""Operations and their events. Those of one sandbox form a queue, ordered by `position`."""

import time
from dataclasses import asdict, replace
from typing import Any

import sqlalchemy as sa

from spacebox.model.errors import OutageError, SpaceboxError
from spacebox.model.ids import new_id
from spacebox.model.operations import (
    ARGUMENT_TYPES,
    NO_ARGUMENTS,
    Arguments,
    Operation,
    OperationEvent,
)
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.tables import operation_events, operations, sandboxes

_UNFINISHED = operations.c.completed_at.is_(None)
# Built once, because each operation runs them and building costs more than running.
_OF_SANDBOX = operations.c.sandbox_id == sa.bindparam("sandbox")
_INSERT = operations.insert()
_BY_ID = sa.select(operations).where(operations.c.id == sa.bindparam("this"))
_LAST_POSITION = sa.select(sa.func.max(operations.c.position)).where(_OF_SANDBOX)
_QUEUE = sa.select(operations).where(_OF_SANDBOX, _UNFINISHED).order_by(operations.c.position)
_CHANGE = operations.update().where(
    operations.c.id == sa.bindparam("this"),
    operations.c.runner.is_not_distinct_from(sa.bindparam("held_by")),
    _UNFINISHED,
)
_ADD_EVENT = (
    operation_events.insert()
    .values(
        sequence=sa.select(sa.func.count() + 1)
        .where(operation_events.c.operation_id == sa.bindparam("this"))
        .scalar_subquery()
    )
    .inline()
)


def enqueue(
    tx: Transaction,
    organization_id: str,
    sandbox_id: str,
    action: Action,
    arguments: Arguments = NO_ARGUMENTS,
) -> Operation:
    operation = Operation(
        id=new_id("op"),
        organization_id=organization_id,
        sandbox_id=sandbox_id,
        position=(tx.scalar(_LAST_POSITION, {"sandbox": sandbox_id}) or 0) + 1,
        action=action,
        state="queued",
        created_at=time.time(),
        arguments=arguments,
    )
    tx.execute(_INSERT, asdict(operation))
    _add_event(tx, operation.id, "created")
    return operation


def record_done(tx: Transaction, organization_id: str, volume_id: str, action: Action) -> Operation:
    """Store an operation on a volume, which needs no queue."""
    operation, now = enqueue(tx, organization_id, volume_id, action), time.time()
    return _change(tx, operation, "completed", state="succeeded", started_at=now, completed_at=now)


def get(tx: Transaction, operation_id: str) -> Operation | None:
    row = tx.execute(_BY_ID, {"this": operation_id}).first()
    return _operation(row) if row else None


def unfinished(tx: Transaction, sandbox_id: str) -> list[Operation]:
    return [_operation(row) for row in tx.execute(_QUEUE, {"sandbox": sandbox_id})]


def latest(tx: Transaction, sandbox_id: str, action: Action) -> Operation | None:
    query = sa.select(operations).filter_by(sandbox_id=sandbox_id, action=action)
    row = tx.execute(query.order_by(operations.c.position.desc()).limit(1)).first()
    return _operation(row) if row else None


def from_position(tx: Transaction, sandbox_id: str, position: int, limit: int) -> list[Operation]:
    query = sa.select(operations).where(
        operations.c.sandbox_id == sandbox_id, operations.c.position >= position
    )
    return [
        _operation(row) for row in tx.execute(query.order_by(operations.c.position).limit(limit))
    ]


def busy_sandboxes(tx: Transaction) -> set[str]:
    return set(tx.scalars(sa.select(operations.c.sandbox_id).where(_UNFINISHED)))


def runners(tx: Transaction) -> list[tuple[str, str | None]]:
    """Return each unfinished operation's sandbox id and runner."""
    query = sa.select(operations.c.sandbox_id, operations.c.runner).where(_UNFINISHED)
    return [(sandbox_id, runner) for sandbox_id, runner in tx.execute(query)]


def sandboxes_changed_since(tx: Transaction, when: float) -> set[str]:
    query = sa.select(operations.c.sandbox_id).where(operations.c.completed_at >= when)
    return set(tx.scalars(query))


def claim(
    tx: Transaction, operation: Operation, runner: str, *, is_paused: bool = False
) -> Operation:
    was_paused = is_paused or operation.arguments.was_paused
    if operation.state == "running":  # An earlier attempt died or was interrupted by an outage.
        _add_event(tx, operation.id, "requeued")
    return _change(
        tx,
        operation,
        "claimed",
        state="running",
        started_at=operation.started_at or time.time(),
        runner=runner,
        attempt=operation.attempt + 1,
        arguments=replace(operation.arguments, was_paused=was_paused),
    )


def release(tx: Transaction, operation: Operation) -> None:
    """Take the operation from its runner, which can then no longer record an outcome."""
    tx.execute(operations.update().filter_by(id=operation.id).values(runner=None))


def succeed(
    tx: Transaction, operation: Operation, state: State, *, changed: bool, **more: Any
) -> Operation:
    result = {"state": state, "changed": changed, **more}
    return _change(
        tx, operation, "completed", state="succeeded", result=result, completed_at=time.time()
    )


def fail(tx: Transaction, operation: Operation, error: SpaceboxError) -> Operation:
    cause = {"code": error.code, "message": error.message, "details": error.details}
    return _change(tx, operation, "failed", state="failed", error=cause, completed_at=time.time())


def events(tx: Transaction, operation_id: str, after: int) -> list[OperationEvent]:
    event = operation_events.c
    query = sa.select(operation_events).where(event.operation_id == operation_id)
    rows = tx.execute(
        query.where(event.sequence > sa.literal(after, sa.BigInteger)).order_by(event.sequence)
    )
    return [OperationEvent(**row._mapping) for row in rows]


def prune(tx: Transaction, before: float) -> int:
    """Keep each sandbox's last operation: its node would reject positions that restart at 1."""
    this, other = operations.c, operations.alias().c
    superseded = sa.exists().where(
        other.sandbox_id == this.sandbox_id, other.position > this.position
    )
    orphaned = ~sa.exists().where(sandboxes.c.id == this.sandbox_id)
    return pruning.delete_batch(tx, operations, this.completed_at < before, superseded | orphaned)


def _change(tx: Transaction, operation: Operation, event: str, **changes: Any) -> Operation:
    row: dict[str, Any] = changes | {"this": operation.id, "held_by": operation.runner}
    if "arguments" in row:
        row["arguments"] = asdict(row["arguments"])
    if not tx.execute(_CHANGE, row).rowcount:
        raise OutageError("the operation was taken over")
    _add_event(tx, operation.id, event)
    return replace(operation, **changes)


def _add_event(tx: Transaction, operation_id: str, event: str) -> None:
    row = {"operation_id": operation_id, "type": f"operation.{event}", "created_at": time.time()}
    tx.execute(_ADD_EVENT, row | {"this": operation_id})


def _operation(row: Any) -> Operation:
    arguments = ARGUMENT_TYPES.get(row.action, Arguments)(**row.arguments)
    return Operation(**{**row._mapping, "action": Action(row.action), "arguments": arguments})
