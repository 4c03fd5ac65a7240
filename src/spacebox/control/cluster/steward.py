"""The leader's rounds: lost nodes, drains, and the work that a dead replica left."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import structlog

from spacebox.control.cluster import losses
from spacebox.control.cluster.registry import FENCING_SECONDS
from spacebox.control.nodes import NODES
from spacebox.control.sandboxes import Sandboxes, enqueue
from spacebox.model.errors import CapacityError, SpaceboxError
from spacebox.model.lifecycle import Action, State
from spacebox.store import leases, nodes, operations, policies, sandboxes, whereabouts
from spacebox.store.database import Transaction

log = structlog.get_logger()

_ROUND_SECONDS = 1
_MOVES_PER_NODE = 4
_RETRY_SECONDS = 10
# For the clocks of replicas that disagree, and for transactions that commit late.
_OVERLAP_SECONDS = 5
_EVACUATIONS = {State.RUNNING: Action.MOVE, State.PAUSED: Action.SUSPEND}


@dataclass
class Steward:
    service: Sandboxes
    # Since when the database has answered without a break.
    _steady_since: float = field(default_factory=time.monotonic)
    _looked_at: float = field(default_factory=time.time)
    _tried: dict[str, float] = field(default_factory=dict)

    async def run(self) -> None:
        duties = self._give_up_on_nodes, self._drain, self._wake_displaced, self._adopt_orphans
        while True:
            news = self.service.changes.next(NODES)
            for duty in duties:
                await self._attempt(duty)
            await self.service.changes.wait(news, _ROUND_SECONDS)

    async def _attempt(self, duty: Callable[[], Awaitable[None]]) -> None:
        try:
            await duty()
        except SpaceboxError as error:
            log.warning("the leader's round is held up", why=error.message)
            self._steady_since = time.monotonic()

    async def _give_up_on_nodes(self) -> None:
        service = self.service
        overdue = await service.database.read(losses.overdue)
        # After an outage of our own, every lease has lapsed through no fault of its node's.
        if time.monotonic() - self._steady_since < service.settings.lease_seconds + FENCING_SECONDS:
            return
        for node_id in overdue:
            if (changed := await service.database.write(losses.give_up, node_id)) is not None:
                log.warning("a node is lost", node=node_id)
                service.changes.announce(NODES, *changed)
                service.activity.note_changes(changed)

    async def _drain(self) -> None:
        def draining(tx: Transaction) -> list[str]:
            return [node.id for node in nodes.everything(tx, state="ready") if node.drain]

        def evacuate(tx: Transaction, node_id: str) -> list[str]:
            residents, begun = whereabouts.residents(tx, node_id), list[str]()
            room = _MOVES_PER_NODE - sum(each.busy for each in residents)
            for each in (each for each in residents if not each.busy):
                if each.at_rest:
                    whereabouts.assign(tx, each.id, None)
                elif len(begun) < room and each.id not in resting:
                    action = _EVACUATIONS.get(each.state, Action.SAVE)
                    begun.append(enqueue(tx, each.organization_id, each.id, action).sandbox_id)
            return begun

        resting = self._resting()
        for node_id in await self.service.database.read(draining):
            self._begin(await self.service.database.write(evacuate, node_id))

    async def _wake_displaced(self) -> None:
        def wake(tx: Transaction, sandbox_id: str) -> list[str]:
            sandbox = sandboxes.get(tx, sandbox_id)
            if not sandbox or not sandbox.where.displaced or operations.unfinished(tx, sandbox_id):
                return []
            try:
                self.service.hosting.place(tx, sandbox, policies.get(tx, sandbox_id))
            except CapacityError:
                return []
            return [enqueue(tx, sandbox.organization_id, sandbox_id, Action.WAKE).sandbox_id]

        resting = self._resting()
        for each in await self.service.database.read(whereabouts.displaced):
            if not each.busy and f"wake {each.id}" not in resting:
                self._begin(await self.service.database.write(wake, each.id), "wake ")

    async def _adopt_orphans(self) -> None:
        """Also tells the timekeeper of changes that a replica died before announcing."""

        def read(tx: Transaction) -> tuple[set[str], set[str]]:
            claims = operations.runners(tx)
            alive = leases.held(tx, {runner for _, runner in claims if runner})
            tended = {sandbox_id for sandbox_id, runner in claims if runner in alive}
            changed = operations.sandboxes_changed_since(tx, self._looked_at - _OVERLAP_SECONDS)
            return {sandbox_id for sandbox_id, _ in claims} - tended, changed

        now = time.time()
        orphans, changed = await self.service.database.read(read)
        self._looked_at = now
        self.service.activity.note_changes(changed)
        for sandbox_id in orphans:
            self.service.runner.nudge(sandbox_id)

    def _begin(self, sandbox_ids: list[str], purpose: str = "") -> None:
        for sandbox_id in sandbox_ids:
            self._tried[purpose + sandbox_id] = time.monotonic()
            self.service.runner.nudge(sandbox_id)

    def _resting(self) -> set[str]:
        """So that what has just failed is not tried again at once."""
        cutoff = time.monotonic() - _RETRY_SECONDS
        self._tried = {each: when for each, when in self._tried.items() if when > cutoff}
        return set(self._tried)
