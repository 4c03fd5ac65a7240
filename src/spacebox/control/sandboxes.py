"""Accepts lifecycle requests, and shows an organization its sandboxes and operations."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial

from spacebox.control import capacity
from spacebox.control.changes import Changes
from spacebox.control.policies import Policies
from spacebox.control.runner import Runner
from spacebox.model.errors import (
    CapacityError,
    FailedPreconditionError,
    NotFoundError,
    RateLimitedError,
    UnavailableError,
)
from spacebox.model.ids import new_id
from spacebox.model.lifecycle import ON_THE_WAY_UP, Action, State, not_running
from spacebox.model.node import Files, Node
from spacebox.model.policy import NetworkPolicy
from spacebox.model.records import Operation, OperationEvent, Sandbox
from spacebox.model.settings import Settings
from spacebox.model.values import Metadata, Once, SandboxSpec
from spacebox.store import idempotency, operations, sandboxes
from spacebox.store.database import Database, Transaction

MAX_QUEUED_OPERATIONS = 256
READY_WAIT_SECONDS = 45
_RECHECK_SECONDS = 60


@dataclass(frozen=True)
class NewSandbox:
    template: str
    name: str | None
    env: dict[str, str]
    metadata: Metadata
    resources: dict[str, int]
    hardware_only: bool
    ephemeral: bool
    network_policy: NetworkPolicy | None


def owned(tx: Transaction, organization_id: str, sandbox_id: str) -> Sandbox:
    sandbox = sandboxes.get(tx, sandbox_id)
    if sandbox is None or sandbox.organization_id != organization_id:
        raise NotFoundError("there is no such sandbox", resource="sandbox")
    return sandbox


def _enqueue(tx: Transaction, organization_id: str, sandbox_id: str, action: Action) -> Operation:
    owned(tx, organization_id, sandbox_id)
    queued = len(operations.unfinished(tx, sandbox_id))
    if queued >= MAX_QUEUED_OPERATIONS + (action is Action.DELETE):
        raise RateLimitedError(f"the sandbox already has {queued} operations queued")
    return operations.enqueue(tx, organization_id, sandbox_id, action)


@dataclass(frozen=True)
class Sandboxes:
    database: Database
    node: Node
    settings: Settings
    changes: Changes
    runner: Runner
    policies: Policies

    async def create(self, organization_id: str, new: NewSandbox, once: Once | None) -> Operation:
        shape = capacity.resolve_shape(new.resources, self.settings)
        if new.hardware_only and self.node.info.accelerator != "kvm":
            message = "hardware isolation is required, but this server has no working KVM"
            raise FailedPreconditionError(message, field="require_isolation")
        refusal = None
        try:
            await self.node.check_room(shape)
        except CapacityError as error:
            refusal = error  # Held back, because a replay needs no room.

        def accept(tx: Transaction) -> Operation:
            if refusal:
                raise refusal
            capacity.check(tx, shape, self.node.info, self.settings)
            spec = SandboxSpec(new_id("sbx"), new.template, shape, new.env, new.hardware_only)
            now = time.time()
            labels = (new.name, new.metadata, new.resources, new.ephemeral)
            sandboxes.insert(tx, Sandbox(spec, organization_id, *labels, now, now))
            if new.network_policy:
                self.policies.store(tx, organization_id, spec.id, new.network_policy)
            return operations.enqueue(tx, organization_id, spec.id, Action.CREATE)

        return await self._accept(accept, once)

    async def act(
        self, organization_id: str, sandbox_id: str, action: Action, once: Once | None = None
    ) -> Operation:
        return await self._accept(
            lambda tx: _enqueue(tx, organization_id, sandbox_id, action), once
        )

    async def update(
        self,
        organization_id: str,
        sandbox_id: str,
        policy: NetworkPolicy | None,
        metadata: Metadata | None,
        once: Once | None,
    ) -> Operation:
        """A policy waits in no queue: it binds open connections by the time that this returns."""

        def accept(tx: Transaction) -> Operation:
            operation = _enqueue(tx, organization_id, sandbox_id, Action.UPDATE)
            if policy:
                self.policies.store(tx, organization_id, sandbox_id, policy)
            if metadata is not None:
                sandboxes.set_metadata(tx, sandbox_id, metadata)
            return operation

        operation = await self._accept(accept, once)
        await self.policies.enforce(sandbox_id)
        return operation

    async def get(self, organization_id: str, sandbox_id: str) -> Sandbox:
        return await self.database.read(owned, organization_id, sandbox_id)

    async def page(self, organization_id: str, before: str | None, limit: int) -> list[Sandbox]:
        return await self.database.read(sandboxes.page, organization_id, before, limit)

    async def running(self, organization_id: str, sandbox_id: str) -> None:
        """Wait for a sandbox that is on its way up; raise for any other that is not running."""
        sandbox = await self.changes.until(
            sandbox_id,
            partial(self.get, organization_id, sandbox_id),
            lambda sandbox: sandbox.state not in ON_THE_WAY_UP,
            READY_WAIT_SECONDS,
        )
        if sandbox.state in ON_THE_WAY_UP:
            raise UnavailableError(f"the sandbox is still {sandbox.state}", reason="not_ready")
        if sandbox.state is not State.RUNNING:
            raise not_running(sandbox_id, sandbox.state, sandbox.failure)

    async def files(self, organization_id: str, sandbox_id: str) -> Files:
        await self.running(organization_id, sandbox_id)
        return await self.node.files(sandbox_id)

    async def operation(self, organization_id: str, operation_id: str, wait: float) -> Operation:
        async def read() -> Operation:
            operation = await self.database.read(operations.get, operation_id)
            if operation is None or operation.organization_id != organization_id:
                raise NotFoundError("there is no such operation", resource="operation")
            return operation

        return await self.changes.until(operation_id, read, lambda found: found.done, wait)

    async def events(self, operation: Operation, after: int) -> list[OperationEvent]:
        return await self.database.read(operations.events, operation.id, after)

    async def follow(self, operation: Operation, after: int) -> AsyncIterator[OperationEvent]:
        def read(tx: Transaction) -> tuple[list[OperationEvent], bool]:
            now = operations.get(tx, operation.id)
            return operations.events(tx, operation.id, after), now is None or now.done

        done = False
        while not done:
            events, done = await self.changes.until(
                operation.id, partial(self.database.read, read), any, _RECHECK_SECONDS
            )
            for event in events:
                after = event.sequence
                yield event

    async def until_deleted(self, sandbox_id: str) -> None:
        read = partial(self.database.read, sandboxes.get, sandbox_id)
        while await self.changes.until(sandbox_id, read, lambda found: not found, _RECHECK_SECONDS):
            pass

    async def _accept(
        self, accept: Callable[[Transaction], Operation], once: Once | None
    ) -> Operation:
        loop = asyncio.get_running_loop()

        def accept_once(tx: Transaction) -> Operation:
            earlier = idempotency.recall(tx, once)
            if earlier and (operation := operations.get(tx, earlier)):
                return operation
            operation = accept(tx)
            idempotency.remember(tx, once, operation.id)
            # From here, so that it happens even if our caller is cancelled meanwhile. The runner's
            # first query queues up behind this transaction.
            loop.call_soon_threadsafe(self.runner.nudge, operation.sandbox_id)
            return operation

        return await self.database.write(accept_once)
