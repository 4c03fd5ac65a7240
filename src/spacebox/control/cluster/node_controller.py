"""The leader's rounds: lost nodes, drains, and the work that a dead replica left."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from spacebox.config.settings import Settings
from spacebox.control.cluster import failover
from spacebox.control.cluster.node_admin import NODES
from spacebox.control.cluster.registry import FENCING_SECONDS
from spacebox.control.operations.executor import OperationExecutor
from spacebox.control.operations.notifier import Notifier
from spacebox.control.operations.queue import enqueue_operation
from spacebox.control.sandboxes.activity import Activity
from spacebox.control.sandboxes.placement import Hosting
from spacebox.model.errors import CapacityError, OutageError, SpaceboxError
from spacebox.model.operations import Arguments
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import WITHOUT_VM, Action, State
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import operations, sandboxes
from spacebox.store.queries.cluster import leases, nodes, placements
from spacebox.store.queries.cluster.placements import PlacedSandbox

log = structlog.get_logger()

_FOR_DRAIN = Arguments(trigger="drain")
_ROUND_SECONDS = 1
_MOVES_PER_NODE = 4
_RETRY_SECONDS = 30
_FORGET_SECONDS = 3600
# For the clocks of replicas that disagree, and for transactions that commit late.
_OVERLAP_SECONDS = 5
_EVACUATIONS = {State.RUNNING: Action.MOVE, State.PAUSED: Action.SUSPEND}


class _Attempts:
    """Remembers recent attempts, so that one that failed is retried later, after the others."""

    def __init__(self) -> None:
        self._ended: dict[tuple[str, int], float] = {}

    def due(self, hosted: list[PlacedSandbox]) -> list[PlacedSandbox]:
        now = time.monotonic()
        self._ended = {k: when for k, when in self._ended.items() if when > now - _FORGET_SECONDS}
        for each in hosted:
            if each.busy and (each.id, each.generation) in self._ended:
                self.note(each)  # It has not ended yet.
        idle = (each for each in hosted if not each.busy)
        return sorted((e for e in idle if self._last(e) < now - _RETRY_SECONDS), key=self._last)

    def note(self, placed: PlacedSandbox) -> None:
        self._ended[placed.id, placed.generation] = time.monotonic()

    def _last(self, placed: PlacedSandbox) -> float:
        return self._ended.get((placed.id, placed.generation), -math.inf)


@dataclass
class NodeController:
    database: Database
    settings: Settings
    notifier: Notifier
    hosting: Hosting
    activity: Activity
    executor: OperationExecutor
    # Since when the database has answered without a break.
    _steady_since: float = field(default_factory=time.monotonic)
    _answered_at: float = field(default_factory=time.monotonic)
    _looked_at: float = field(default_factory=time.time)
    _moves: _Attempts = field(default_factory=_Attempts)
    _wakes: _Attempts = field(default_factory=_Attempts)

    async def run(self) -> None:
        duties = self._mark_lost_nodes, self._drain, self._wake_displaced, self._adopt_orphans
        while True:
            news = self.notifier.next(NODES)
            for duty in duties:
                await self._attempt(duty)
            await self.notifier.wait(news, _ROUND_SECONDS)

    async def _attempt(self, duty: Callable[[], Awaitable[None]]) -> None:
        try:
            await duty()
        except SpaceboxError as error:
            log.warning("the leader's round is held up", why=error.message)
            if isinstance(error, OutageError):
                self._steady_since = time.monotonic()

    async def _mark_lost_nodes(self) -> None:
        overdue = await self.database.read(failover.overdue)
        if time.monotonic() - self._answered_at > _ROUND_SECONDS + self.settings.lease_seconds / 2:
            self._steady_since = time.monotonic()  # It hung.
        self._answered_at = time.monotonic()
        # After an outage of our own, every lease has lapsed through no fault of its node's.
        if time.monotonic() - self._steady_since < self.settings.lease_seconds + FENCING_SECONDS:
            return
        for node_id in overdue:
            if (changed := await self.database.write(failover.mark_lost, node_id)) is not None:
                log.warning("a node is lost", node=node_id)
                self.notifier.announce(NODES, *changed)
                self.activity.note_changes(changed)

    async def _drain(self) -> None:
        def draining(tx: Transaction) -> list[str]:
            return [node.id for node in nodes.find(tx, state="ready") if node.drain]

        def release_sleepers(tx: Transaction, node_id: str) -> list[PlacedSandbox]:
            staying = []
            for each in placements.on_node(tx, node_id):
                if each.fully_saved and not each.busy:
                    placements.assign(tx, each.id, None)
                else:
                    staying.append(each)
            return staying

        for node_id in await self.database.read(draining):
            staying = await self.database.write(release_sleepers, node_id)
            room = max(0, _MOVES_PER_NODE - sum(each.busy for each in staying))
            for each in self._moves.due(staying)[:room]:
                await self._begin(self._moves, each, _evacuation)

    async def _wake_displaced(self) -> None:
        def wake(tx: Transaction, sandbox: Sandbox) -> Action | None:
            with suppress(CapacityError):
                self.hosting.place(tx, sandbox, sandboxes.get_policy(tx, sandbox.id))
                return Action.WAKE if sandbox.placement.displaced else None
            return None

        for each in self._wakes.due(await self.database.read(placements.displaced)):
            await self._begin(self._wakes, each, wake)

    async def _begin(
        self,
        attempts: _Attempts,
        placed: PlacedSandbox,
        choose: Callable[[Transaction, Sandbox], Action | None],
    ) -> None:
        def accept(tx: Transaction) -> bool:
            sandbox = sandboxes.get(tx, placed.id)
            if sandbox is None or operations.unfinished(tx, sandbox.id):
                return False
            if action := choose(tx, sandbox):
                enqueue_operation(tx, sandbox.organization_id, sandbox.id, action, _FOR_DRAIN)
            return action is not None

        if await self.database.write(accept):
            attempts.note(placed)
            self.executor.schedule(placed.id)

    async def _adopt_orphans(self) -> None:
        """Schedule operations with no runner, and note changes that a dead replica left."""

        def read(tx: Transaction) -> tuple[set[str], set[str]]:
            claims = operations.runners(tx)
            alive = leases.held(tx, {runner for _, runner in claims if runner})
            tended = {sandbox_id for sandbox_id, runner in claims if runner in alive}
            changed = operations.sandboxes_changed_since(tx, self._looked_at - _OVERLAP_SECONDS)
            return {sandbox_id for sandbox_id, _ in claims} - tended, changed

        now = time.time()
        orphans, changed = await self.database.read(read)
        self._looked_at = now
        self.activity.note_changes(changed)
        for sandbox_id in orphans:
            self.executor.schedule(sandbox_id)


def _evacuation(_: Transaction, sandbox: Sandbox) -> Action | None:
    if sandbox.state in WITHOUT_VM:
        return None if sandbox.placement.fully_saved else Action.SAVE
    return _EVACUATIONS.get(sandbox.state)
