"""Each sandbox's durable queue of operations: adding to it, and following their progress."""

from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any

import attrs
import structlog

from spacebox.control.operations.executor import OperationExecutor
from spacebox.control.operations.notifier import Notifier, progress_of
from spacebox.control.ownership import owned_sandbox
from spacebox.model.errors import (
    NotFoundError,
    RateLimitedError,
    error_for,
)
from spacebox.model.operations import (
    NO_ARGUMENTS,
    Arguments,
    ForkArguments,
    IdempotencyKey,
    Operation,
    OperationEvent,
    SnapshotArguments,
)
from spacebox.model.sandbox.lifecycle import Action
from spacebox.store.database import Database, Transaction, after_commit
from spacebox.store.queries import audit, idempotency, operations, sandboxes

log = structlog.get_logger()

MAX_QUEUED_OPERATIONS = 256
_RECHECK_SECONDS = 60


def enqueue_operation(
    tx: Transaction,
    organization_id: str,
    sandbox_id: str,
    action: Action,
    arguments: Arguments = NO_ARGUMENTS,
) -> Operation:
    owned_sandbox(tx, organization_id, sandbox_id)
    queue = operations.unfinished(tx, sandbox_id)
    waking = queue[-1] if action is Action.WAKE and queue and queue[-1].action is action else None
    # Join a wake that is queued. A user's wake can't join one by use, which may be refused.
    if waking and (arguments.trigger or not waking.arguments.trigger):
        return waking
    queued = len(queue)
    if queued >= MAX_QUEUED_OPERATIONS + (action is Action.DELETE):
        raise RateLimitedError(f"the sandbox already has {queued} operations queued")
    operation = operations.enqueue(tx, organization_id, sandbox_id, action, arguments)
    snapshot_id = arguments.snapshot_id if isinstance(arguments, SnapshotArguments) else None
    children = arguments.sandbox_ids if isinstance(arguments, ForkArguments) else None
    audit_operation(tx, operation, snapshot_id=snapshot_id, sandbox_ids=children)
    return operation


def replayed_operation(tx: Transaction, request_key: IdempotencyKey | None) -> Operation | None:
    """Return the operation that this request started when it was first sent, if any."""
    earlier = idempotency.lookup(tx, request_key)
    return operations.get(tx, earlier) if earlier else None


def accept_once(
    tx: Transaction, accept: Callable[[Transaction], Operation], request_key: IdempotencyKey | None
) -> Operation:
    """Run `accept`, unless this request has been accepted before."""
    if earlier := replayed_operation(tx, request_key):
        return earlier
    operation = accept(tx)
    idempotency.record(tx, request_key, operation.id)
    return operation


def audit_operation(tx: Transaction, operation: Operation, **details: Any) -> None:
    what = operation.organization_id, f"sandbox.{operation.action}", operation.id
    audit.record(tx, *what, sandbox_id=operation.sandbox_id, **details)


@attrs.frozen(kw_only=True)
class OperationQueue:
    _database: Database
    _notifier: Notifier
    _executor: OperationExecutor

    async def accept(
        self, accept: Callable[[Transaction], Operation], request_key: IdempotencyKey | None
    ) -> Operation:
        def accept_and_run(tx: Transaction) -> Operation:
            operation = accept(tx)
            self.run_after_commit(tx, [operation.sandbox_id])
            if isinstance(operation.arguments, ForkArguments):
                self.run_after_commit(tx, operation.arguments.sandbox_ids)
            return operation

        accepted = await self._database.write(accept_once, accept_and_run, request_key)
        ids = {"operation_id": accepted.id, "sandbox_id": accepted.sandbox_id}
        log.info("operation accepted", **ids, action=accepted.action)
        return accepted

    def run_after_commit(self, tx: Transaction, sandbox_ids: Iterable[str]) -> None:
        for each in sandbox_ids:
            after_commit(tx, partial(self._executor.schedule, each))

    async def get(self, organization_id: str, operation_id: str, wait: float) -> Operation:
        async def read() -> Operation:
            operation = await self._database.read(operations.get, operation_id)
            if operation is None or operation.organization_id != organization_id:
                raise NotFoundError("there is no such operation", resource="operation")
            return operation

        return await self._notifier.until(operation_id, read, lambda found: found.done, wait)

    async def outcome(self, operation: Operation) -> Operation:
        """Wait for its end, and raise its error if it has one."""
        while not operation.done:
            operation = await self.get(operation.organization_id, operation.id, _RECHECK_SECONDS)
        if cause := operation.error:
            raise error_for(cause["code"], cause["message"], cause["details"])
        return operation

    async def events(self, operation: Operation, after: int) -> list[OperationEvent]:
        return await self._database.read(operations.events, operation.id, after)

    async def follow(self, operation: Operation, after: int) -> AsyncIterator[OperationEvent]:
        def read(tx: Transaction) -> tuple[list[OperationEvent], bool]:
            now = operations.get(tx, operation.id)
            return operations.events(tx, operation.id, after), now is None or now.done

        done = False
        while not done:
            events, done = await self._notifier.until(
                progress_of(operation.id), partial(self._database.read, read), any, _RECHECK_SECONDS
            )
            for event in events:
                after = event.sequence
                yield event

    async def history(self, sandbox_id: str, position: int) -> AsyncIterator[Operation]:
        """Yield the sandbox's operations from `position` on, until it is deleted."""

        def read(tx: Transaction) -> tuple[list[Operation], bool]:
            is_deleted = not sandboxes.state_of(tx, sandbox_id)
            return operations.from_position(tx, sandbox_id, position, 100), is_deleted

        while found := (
            await self._notifier.eventually(sandbox_id, partial(self._database.read, read), any)
        )[0]:
            for operation in found:
                position = operation.position + 1
                yield operation
