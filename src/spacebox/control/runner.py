"""Carries out operations: each sandbox's in order, different sandboxes' at once.

An operation is in the database before it is acknowledged and stays unfinished until its outcome is
there too. So after a crash the next server simply runs what is unfinished.
"""

import asyncio
from dataclasses import dataclass

import structlog

from spacebox.control import capacity
from spacebox.control.changes import Changes
from spacebox.control.policies import Policies
from spacebox.model import lifecycle
from spacebox.model.errors import OperationFailedError, SpaceboxError
from spacebox.model.lifecycle import Action, State, Step
from spacebox.model.node import Node
from spacebox.model.records import Operation, Sandbox
from spacebox.model.settings import Settings
from spacebox.model.values import Boot, SandboxReport
from spacebox.store import operations, sandboxes
from spacebox.store.database import Database, Transaction

log = structlog.get_logger()

_RETRY_SECONDS = 2


@dataclass(frozen=True)
class _Claim:
    operation: Operation
    # None for an update, or if the operation ended as soon as it was looked at.
    work: tuple[Sandbox, Step] | None = None


class Runner:
    def __init__(
        self,
        database: Database,
        node: Node,
        settings: Settings,
        changes: Changes,
        policies: Policies,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._database = database
        self._node = node
        self._settings = settings
        self._changes = changes
        self._policies = policies
        self._tasks = tasks
        self._lanes: dict[str, asyncio.Task[None]] = {}
        self._nudged: set[str] = set()

    @property
    def idle(self) -> bool:
        return not self._lanes

    def nudge(self, sandbox_id: str) -> None:
        """Run the sandbox's unfinished operations, then bring its state in line with the node's."""
        self._nudged.add(sandbox_id)
        if sandbox_id not in self._lanes:
            self._lanes[sandbox_id] = self._tasks.create_task(self._lane(sandbox_id))

    async def recover(self) -> None:
        states = await self._database.read(sandboxes.states)
        busy = await self._database.read(operations.busy_sandboxes)
        reports = {report.id: report for report in await self._node.reports()}
        for sandbox_id in reports.keys() - states.keys():
            # Its disk is kept: the database may be the one that is wrong.
            log.warning("stopping a sandbox that the database does not know", sandbox=sandbox_id)
            await self._node.stop(sandbox_id, flush=True)
        for report in reports.values():
            if report.state not in lifecycle.WITHOUT_VM:
                await self._policies.enforce(report.id)
        for sandbox_id in states.keys() - busy:
            await self._database.write_unsynced(_reconcile, sandbox_id, reports.get(sandbox_id))
        for sandbox_id in busy:
            self.nudge(sandbox_id)

    async def follow_node(self) -> None:
        async for sandbox_id in self._node.changes():
            self.nudge(sandbox_id)

    def cancel(self) -> None:
        for lane in self._lanes.values():
            lane.cancel()

    async def _lane(self, sandbox_id: str) -> None:
        try:
            while sandbox_id in self._nudged:
                self._nudged.remove(sandbox_id)
                try:
                    await self._catch_up(sandbox_id)
                except Exception:  # The database, as a rule. The work is still queued there.
                    log.exception("operations are held up", sandbox=sandbox_id)
                    self._nudged.add(sandbox_id)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._lanes[sandbox_id]

    async def _catch_up(self, sandbox_id: str) -> None:
        while claim := await self._database.write_unsynced(self._claim_next, sandbox_id):
            self._changes.announce(sandbox_id, claim.operation.id)
            if claim.work:
                await self._run(claim.operation, *claim.work)
            elif claim.operation.action is Action.UPDATE:
                await self._policies.enforce(sandbox_id)
                await self._database.write_unsynced(_succeed_in_place, claim.operation)
            self._changes.announce(sandbox_id, claim.operation.id)
        report = await self._node.report(sandbox_id)
        await self._database.write_unsynced(_reconcile, sandbox_id, report)
        self._changes.announce(sandbox_id)

    def _claim_next(self, tx: Transaction, sandbox_id: str) -> _Claim | None:
        if not (queue := operations.unfinished(tx, sandbox_id)):
            return None
        operation = operations.claim(tx, queue[0])
        sandbox = sandboxes.get(tx, sandbox_id)
        state = sandbox.state if sandbox else State.DELETED
        if operation.action is Action.UPDATE:
            return _Claim(operation)
        try:
            step = lifecycle.step(operation.action, state)
            if sandbox is None or step is None:
                return _Claim(operations.succeed(tx, operation, state, changed=False))
            if step is lifecycle.START and state is not step.during:
                capacity.check(tx, sandbox.spec.shape, self._node.info, self._settings)
        except SpaceboxError as error:
            return _Claim(operations.fail(tx, operation, error))
        sandboxes.set_state(tx, sandbox_id, step.during)
        return _Claim(operation, (sandbox, step))

    async def _run(self, operation: Operation, sandbox: Sandbox, step: Step) -> None:
        try:
            boot = await self._perform(operation.action, sandbox, step)
        except Exception as cause:
            error = _explain(cause, operation)
            report = await self._node.report(sandbox.id)

            def fail(tx: Transaction) -> None:
                _reconcile(tx, sandbox.id, report, error.message)
                operations.fail(tx, operation, error)

            await self._database.write(fail)
        else:

            def succeed(tx: Transaction) -> None:
                sandboxes.set_state(tx, sandbox.id, step.after, boot=boot)
                operations.succeed(tx, operation, step.after, changed=True)

            # If a power cut loses this, the operation runs again to the same end.
            await self._database.write_unsynced(succeed)

    async def _perform(self, action: Action, sandbox: Sandbox, step: Step) -> Boot | None:
        match step:
            case lifecycle.CREATE:
                await self._policies.enforce(sandbox.id)
                return await self._node.create(sandbox.spec)
            case lifecycle.START:
                await self._node.check_room(sandbox.spec.shape)
                await self._policies.enforce(sandbox.id)
                return await self._node.start(sandbox.id)
            case lifecycle.PAUSE:
                await self._node.pause(sandbox.id)
            case lifecycle.RESUME:
                await self._node.resume(sandbox.id)
            case lifecycle.STOP:
                await self._node.stop(sandbox.id, flush=action is Action.STOP)
            case lifecycle.DELETE:
                await self._node.delete(sandbox.id)
        return None


def _succeed_in_place(tx: Transaction, operation: Operation) -> None:
    state = sandboxes.state_of(tx, operation.sandbox_id) or State.DELETED
    operations.succeed(tx, operation, state, changed=True)


def _reconcile(
    tx: Transaction,
    sandbox_id: str,
    report: SandboxReport | None,
    if_missing: str = "its host has no disk for it",
) -> None:
    sandbox = sandboxes.get(tx, sandbox_id)
    if sandbox is None or (report is None and sandbox.state is State.FAILED):
        return
    report = report or SandboxReport(sandbox_id, State.FAILED, if_missing)
    if (report.state, report.failure) != (sandbox.state, sandbox.failure):
        sandboxes.set_state(tx, sandbox_id, report.state, failure=report.failure)


def _explain(error: Exception, operation: Operation) -> SpaceboxError:
    if isinstance(error, SpaceboxError):
        log.warning("operation failed", operation=operation.id, why=error.message)
        return error if error.code != "internal" else OperationFailedError(error.message)
    log.error("operation failed", operation=operation.id, exc_info=error)
    cause = error.strerror if isinstance(error, OSError) else None
    return OperationFailedError(f"the host failed: {cause or 'its log says why'}")
