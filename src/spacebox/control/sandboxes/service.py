"""Accepts lifecycle requests, and shows an organization its sandboxes and operations."""

from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import structlog

from spacebox.config.settings import Settings
from spacebox.control.network.policies import Policies, require_unchanged
from spacebox.control.operations.executor import OperationExecutor
from spacebox.control.operations.notifier import Notifier, progress_of
from spacebox.control.sandboxes.activity import Activity
from spacebox.control.sandboxes.placement import Hosting
from spacebox.model.errors import (
    ConflictError,
    FailedPreconditionError,
    NotFoundError,
    RateLimitedError,
    error_for,
)
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.network.traffic import Counters
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey, Operation, OperationEvent
from spacebox.model.records import Dataset, Sandbox, SandboxFilter, Snapshot
from spacebox.model.sandbox.lifecycle import Action, not_running
from spacebox.model.sandbox.lifetime import Lifetime
from spacebox.model.sandbox.spec import Metadata, ResourceUsage
from spacebox.store.database import Database, Transaction, after_commit
from spacebox.store.queries import audit, datasets, idempotency, operations, sandboxes, snapshots
from spacebox.util.text import storable

log = structlog.get_logger()

MAX_QUEUED_OPERATIONS = 256
_RECHECK_SECONDS = 60


def owned(tx: Transaction, organization_id: str, sandbox_id: str) -> Sandbox:
    sandbox = sandboxes.get(tx, sandbox_id)
    if sandbox is None or sandbox.organization_id != organization_id:
        raise NotFoundError("there is no such sandbox", resource="sandbox")
    return sandbox


def named(tx: Transaction, organization_id: str, name: str) -> str | None:
    found = sandboxes.named(tx, organization_id, name, 5) if storable(name) == name else []
    if len(found) > 1:
        message = f"several sandboxes have that name, so use an id: {', '.join(sorted(found))}"
        raise ConflictError(message, reason="ambiguous_name")
    return next(iter(found), None)


def owned_snapshot(tx: Transaction, organization_id: str, snapshot_id: str) -> Snapshot:
    for snapshot in snapshots.page(tx, organization_id, None, 1, id=snapshot_id):
        return snapshot
    raise NotFoundError("there is no such snapshot", resource="snapshot")


def owned_dataset(tx: Transaction, organization_id: str, name: str) -> Dataset:
    for dataset in datasets.ready(tx, organization_id, name=name):
        return dataset
    raise NotFoundError(f"there is no dataset {name}", resource="dataset")


def enqueue(
    tx: Transaction, organization_id: str, sandbox_id: str, action: Action, **arguments: Any
) -> Operation:
    owned(tx, organization_id, sandbox_id)
    queue = operations.unfinished(tx, sandbox_id)
    waking = queue[-1] if action is Action.WAKE and queue and queue[-1].action is action else None
    # A wake by use may be refused where a user's own would not be.
    if waking and ("trigger" in arguments or "trigger" not in waking.arguments):
        return waking
    queued = len(queue)
    if queued >= MAX_QUEUED_OPERATIONS + (action is Action.DELETE):
        raise RateLimitedError(f"the sandbox already has {queued} operations queued")
    operation = operations.enqueue(tx, organization_id, sandbox_id, action, arguments)
    record(tx, operation, **{name: arguments.get(name) for name in ("snapshot_id", "sandbox_ids")})
    return operation


def replayed(tx: Transaction, once: IdempotencyKey | None) -> Operation | None:
    """What this request led to when it was first sent."""
    earlier = idempotency.lookup(tx, once)
    return operations.get(tx, earlier) if earlier else None


def record(tx: Transaction, operation: Operation, **details: Any) -> None:
    what = operation.organization_id, f"sandbox.{operation.action}", operation.id
    audit.record(tx, *what, sandbox_id=operation.sandbox_id, **details)


@dataclass(frozen=True)
class Sandboxes:
    database: Database
    node: Node
    settings: Settings
    changes: Notifier
    runner: OperationExecutor
    policies: Policies
    activity: Activity
    hosting: Hosting

    async def id_of(self, organization_id: str, name: str) -> str:
        if found := await self.database.read(named, organization_id, name):
            return found
        raise NotFoundError("there is no such sandbox", resource="sandbox")

    async def act(
        self,
        organization_id: str,
        sandbox_id: str,
        action: Action,
        once: IdempotencyKey | None = None,
    ) -> Operation:
        return await self.accept(lambda tx: enqueue(tx, organization_id, sandbox_id, action), once)

    async def act_unasked(self, sandbox: Sandbox, action: Action, trigger: str) -> Operation:
        """`control/sandboxes/halts.py` says what each trigger means."""
        owner = sandbox.organization_id
        return await self.accept(
            lambda tx: enqueue(tx, owner, sandbox.id, action, trigger=trigger), None
        )

    async def keep_halted(self, sandbox: Sandbox) -> None:
        """Treat it as halted by its user, whoever did that."""

        def change(tx: Transaction) -> None:
            if owned(tx, sandbox.organization_id, sandbox.id).halted_by:
                sandboxes.set_halted_by(tx, sandbox.id, "user")

        await self.database.write(change)

    async def delete_page(
        self, organization_id: str, last: str | None, limit: int, search: SandboxFilter
    ) -> tuple[list[Operation], str | None]:
        """Also returns the last id that it came to, if there are more."""

        def accept(tx: Transaction) -> tuple[list[Operation], str | None]:
            found = sandboxes.page(
                tx, organization_id, last, limit + 1, ascending=False, search=search
            )
            ids = [each.id for each in found[:limit]]
            for each in ids:
                after_commit(tx, partial(self.runner.nudge, each))
            accepted = [enqueue(tx, organization_id, each, Action.DELETE) for each in ids]
            return accepted, ids[-1] if len(found) > limit else None

        return await self.database.write(accept)

    async def update(
        self,
        organization_id: str,
        sandbox_id: str,
        once: IdempotencyKey | None,
        *,
        policy: NetworkPolicy | None = None,
        expected_policies: Collection[str] | None = None,
        metadata: Metadata | None = None,
        lifetime: Callable[[Lifetime], Lifetime] | None = None,
        action: Action = Action.UPDATE,
    ) -> Operation:
        """A policy waits in no queue: it binds open connections by the time that this returns.

        With `expected_policies`, nothing changes unless the policy has one of those digests.
        """

        def accept(tx: Transaction) -> Operation:
            operation = enqueue(tx, organization_id, sandbox_id, action)
            if expected_policies is not None:
                require_unchanged(tx, sandbox_id, expected_policies)
            if lifetime:
                before = owned(tx, organization_id, sandbox_id).lifetime
                sandboxes.set_lifetime(tx, sandbox_id, lifetime(before))
                audit.record(tx, organization_id, "lifetime.set", sandbox_id=sandbox_id)
            if policy:
                self.policies.store(tx, organization_id, sandbox_id, policy)
            if metadata is not None:
                sandboxes.set_metadata(tx, sandbox_id, metadata)
            return operation

        operation = await self.accept(accept, once)
        await self.policies.enforce(sandbox_id)
        return operation

    async def set_timeout(
        self, organization_id: str, sandbox_id: str, seconds: float, once: IdempotencyKey | None
    ) -> None:
        """It restarts the clock, and wakes nothing."""

        def change(before: Lifetime) -> Lifetime:
            if (stage := before.idle.timeout) is None:
                raise FailedPreconditionError("the sandbox's idle policy is not a single timeout")
            return replace(
                before, idle=replace(before.idle, stages=(replace(stage, after=seconds),))
            )

        self.activity.note_use((await self.get(organization_id, sandbox_id)).id, "access")
        await self.update(organization_id, sandbox_id, once, lifetime=change)

    async def usage(
        self, organization_id: str, sandbox_id: str
    ) -> tuple[ResourceUsage, Counters | None]:
        sandbox = await self.get(organization_id, sandbox_id)
        if sandbox.boot is None:
            raise not_running(sandbox_id, sandbox.state)
        return await self.node.usage(sandbox_id)

    async def get(self, organization_id: str, sandbox_id: str) -> Sandbox:
        return self.activity.up_to_date(
            await self.database.read(owned, organization_id, sandbox_id)
        )

    async def get_any(self, sandbox_id: str) -> Sandbox:
        """For a caller who has shown a token of this very sandbox's."""
        if sandbox := await self.database.read(sandboxes.get, sandbox_id):
            return sandbox
        raise NotFoundError("there is no such sandbox", resource="sandbox")

    async def reachable_ids(self) -> list[str]:
        """Of every organization: all that have a VM, and as many again that sleep."""
        return await self.database.read(sandboxes.newest_ids, 2 * self.settings.max_sandboxes)

    async def page(
        self,
        organization_id: str,
        last: str | None,
        limit: int,
        *,
        ascending: bool = False,
        search: SandboxFilter | None = None,
    ) -> list[Sandbox]:
        found = await self.database.read(
            sandboxes.page, organization_id, last, limit, ascending=ascending, search=search
        )
        return list(map(self.activity.up_to_date, found))

    async def operation(self, organization_id: str, operation_id: str, wait: float) -> Operation:
        async def read() -> Operation:
            operation = await self.database.read(operations.get, operation_id)
            if operation is None or operation.organization_id != organization_id:
                raise NotFoundError("there is no such operation", resource="operation")
            return operation

        return await self.changes.until(operation_id, read, lambda found: found.done, wait)

    async def outcome(self, operation: Operation) -> Operation:
        """Wait for its end, and raise its error if it has one."""
        while not operation.done:
            operation = await self.operation(
                operation.organization_id, operation.id, _RECHECK_SECONDS
            )
        if cause := operation.error:
            raise error_for(cause["code"], cause["message"], cause["details"])
        return operation

    async def events(self, operation: Operation, after: int) -> list[OperationEvent]:
        return await self.database.read(operations.events, operation.id, after)

    async def follow(self, operation: Operation, after: int) -> AsyncIterator[OperationEvent]:
        def read(tx: Transaction) -> tuple[list[OperationEvent], bool]:
            now = operations.get(tx, operation.id)
            return operations.events(tx, operation.id, after), now is None or now.done

        done = False
        while not done:
            events, done = await self.changes.until(
                progress_of(operation.id), partial(self.database.read, read), any, _RECHECK_SECONDS
            )
            for event in events:
                after = event.sequence
                yield event

    async def until_deleted(self, sandbox_id: str) -> None:
        read = partial(self.database.read, sandboxes.get, sandbox_id)
        await self.changes.eventually(sandbox_id, read, lambda found: not found)

    async def history(self, sandbox_id: str, position: int) -> AsyncIterator[Operation]:
        """Each of its operations from that position on, as it is accepted, until it is deleted."""

        def read(tx: Transaction) -> tuple[list[Operation], bool]:
            return operations.from_position(tx, sandbox_id, position, 100), not sandboxes.state_of(
                tx, sandbox_id
            )

        while found := (
            await self.changes.eventually(sandbox_id, partial(self.database.read, read), any)
        )[0]:
            for operation in found:
                position = operation.position + 1
                yield operation

    async def accept(
        self, accept: Callable[[Transaction], Operation], once: IdempotencyKey | None
    ) -> Operation:
        def accept_once(tx: Transaction) -> Operation:
            if earlier := replayed(tx, once):
                return earlier
            operation = accept(tx)
            idempotency.record(tx, once, operation.id)
            for each in (operation.sandbox_id, *operation.arguments.get("sandbox_ids", ())):
                after_commit(tx, partial(self.runner.nudge, each))
            return operation

        accepted = await self.database.write(accept_once)
        ids = {"operation_id": accepted.id, "sandbox_id": accepted.sandbox_id}
        log.info("operation accepted", **ids, action=accepted.action)
        return accepted
