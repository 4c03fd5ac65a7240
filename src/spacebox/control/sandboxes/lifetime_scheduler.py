"""Does to each sandbox what its lifetime says, when the time comes."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import attrs
import structlog

from spacebox.control.operations.queue import OperationQueue
from spacebox.control.sandboxes.activity import Activity
from spacebox.control.sandboxes.halts import NOT_DUE
from spacebox.control.sandboxes.service import Sandboxes
from spacebox.control.snapshots.service import Snapshots
from spacebox.model.errors import SpaceboxError
from spacebox.model.node import Node
from spacebox.model.records import Sandbox
from spacebox.model.sandbox import lifetime
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.spec import GuestActivity
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import operations, sandboxes
from spacebox.util.redaction import loggable
from spacebox.util.tasks import with_timeout

log = structlog.get_logger()

_TICK_SECONDS = 0.2
_LONGEST_GAP_SECONDS = 300
_RETRY_SECONDS = 60
_ASKING_SECONDS = 5
_NOTHING_YET = GuestActivity(0, 0, 0)


@dataclass
class _Watch:
    due: float = 0.0
    sampled: float = 0.0
    seen: GuestActivity = _NOTHING_YET
    # So that an action that has failed is not tried again at once.
    resting_until: float = 0.0
    considering: bool = False


@attrs.frozen(kw_only=True)
class LifetimeScheduler:
    _database: Database
    _node: Node
    _activity: Activity
    _sandboxes: Sandboxes
    _operations: OperationQueue
    _snapshots: Snapshots
    _watches: dict[str, _Watch] = attrs.field(init=False, factory=dict)
    # So that a start with many sandboxes leaves the database to requests too.
    _reading: asyncio.Semaphore = attrs.field(init=False, factory=lambda: asyncio.Semaphore(2))

    async def run(self) -> None:
        activity = self._activity
        activity.changed.update(await self._database.read(sandboxes.states))
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_TICK_SECONDS)  # Also keeps this out of a first command's way.
                activity.any_changed.clear()
                now = time.time()
                while activity.changed:
                    self._watches.setdefault(activity.changed.pop(), _Watch(sampled=now)).due = 0
                for sandbox_id, watch in self._watches.items():
                    if watch.due <= now and not watch.considering:
                        watch.due, watch.considering = math.inf, True
                        tasks.create_task(self._consider(sandbox_id, watch))
                soonest = min((watch.due for watch in self._watches.values()), default=math.inf)
                with suppress(TimeoutError):
                    wait = min(soonest - now - _TICK_SECONDS, _LONGEST_GAP_SECONDS)
                    await with_timeout(activity.any_changed.wait(), max(wait, 0))

    async def _consider(self, sandbox_id: str, watch: _Watch) -> None:
        try:
            due = await self._act_if_due(sandbox_id, watch)
        except Exception as error:  # One sandbox's surprise must not end the server.
            log.warning("could not apply a lifetime", sandbox_id=sandbox_id, why=loggable(error))
            due = time.time() + _RETRY_SECONDS
        watch.due, watch.considering = min(watch.due, due), False
        self._activity.any_changed.set()

    async def _act_if_due(self, sandbox_id: str, watch: _Watch) -> float:
        """Returns when to look again. The end of any operation makes us look too."""

        def read(tx: Transaction) -> tuple[Sandbox | None, bool]:
            return sandboxes.get(tx, sandbox_id), bool(operations.unfinished(tx, sandbox_id))

        async with self._reading:
            stored, busy = await self._database.read(read)
        if stored is None:
            self._watches.pop(sandbox_id, None)
            self._activity.forget(sandbox_id)
            return math.inf
        if busy:  # A queue that is never empty must not put off the one limit that is absolute.
            stored = replace(
                stored,
                lifetime=replace(
                    stored.lifetime,
                    idle=lifetime.IdlePolicy(),
                    snapshots=None,
                    suspended_expiry=None,
                ),
            )
        next_sample = await self._sample(stored, watch)
        sandbox, now = self._activity.up_to_date(stored), time.time()
        if sandbox is not stored:
            self._database.write_soon(sandboxes.set_clocks, sandbox_id, sandbox.clocks)
        planned = lifetime.schedule(
            sandbox.lifetime, sandbox.clocks, sandbox.state, sandbox.halted_by
        )
        overdue = [action for when, action in planned if when <= now]
        if not overdue:
            return min([next_sample, *(when for when, _ in planned)])
        action = max(overdue, key=lifetime.severity)
        if action is Action.CHECKPOINT:
            self._activity.note(sandbox_id, "snapshotted")
            await self._snapshots.checkpoint(
                sandbox.organization_id, sandbox_id, None, None, "periodic"
            )
            return math.inf
        if now >= watch.resting_until:
            log.info(f"its time has come to {action}", sandbox_id=sandbox_id)
            await self._carry_out(sandbox, action, watch)
        return max(watch.resting_until, now)

    async def _carry_out(self, sandbox: Sandbox, action: Action, watch: _Watch) -> None:
        owner = sandbox.organization_id
        operation = await self._sandboxes.trigger(sandbox, action, "timer")
        error = (await self._operations.get(owner, operation.id, _RETRY_SECONDS)).error
        if error and error["details"].get("reason") != NOT_DUE:
            watch.resting_until = time.time() + _RETRY_SECONDS
            if action is Action.SUSPEND:  # For lack of disk, as a rule. It must still not run on.
                await self._sandboxes.trigger(sandbox, Action.PAUSE, "failed_suspend")

    async def _sample(self, sandbox: Sandbox, watch: _Watch) -> float:
        """Ask what the guest has been doing, if it is time to. Returns when to ask next."""
        idle, now = sandbox.lifetime.idle, time.time()
        if sandbox.state is not State.RUNNING or not idle.stages:
            watch.sampled = now
            return math.inf
        gap = min(min(stage.after for stage in idle.stages) / 4, _LONGEST_GAP_SECONDS)
        clocks = self._activity.up_to_date(sandbox).clocks
        deadline = min(lifetime.idle_deadline(idle, stage, clocks) for stage in idle.stages)
        if now >= min(watch.sampled + gap, deadline):
            seen = GuestActivity(1, 0, 0)  # A guest that is slow to answer is busy.
            with suppress(SpaceboxError, TimeoutError):
                seen = await with_timeout(self._node.activity(sandbox.id), _ASKING_SECONDS)
            if seen.running or seen != watch.seen:
                self._activity.note(sandbox.id, "guest_active")
            watch.seen, watch.sampled = seen, now
        return watch.sampled + gap
