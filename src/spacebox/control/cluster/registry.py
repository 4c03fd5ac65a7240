"""Answers nodes: lets them in, renews their leases, and tells them what they should hold."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from spacebox.blobs.catalog import Catalog
from spacebox.control.accounts.audit import record_for_operator
from spacebox.control.cluster import failover
from spacebox.control.cluster.node_admin import NODES
from spacebox.control.cluster.node_clients import NodeClients
from spacebox.control.operations.notifier import Notifier
from spacebox.control.operations.queue import enqueue_operation
from spacebox.control.services import Services
from spacebox.model.audit import Actor, CredentialUse
from spacebox.model.cluster import SNAPSHOTS, Admission, HeartbeatReply, Inventory, NodeProfile
from spacebox.model.errors import FailedPreconditionError, OutageError, SpaceboxError
from spacebox.model.sandbox.lifecycle import WITHOUT_VM, Action, State
from spacebox.model.templates.builds import is_stored
from spacebox.rpc.services import QUERIES
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import builds, sandboxes, snapshots, templates, volumes
from spacebox.store.queries.cluster import leases, nodes, placements
from spacebox.util.tasks import with_timeout
from spacebox.util.vault import Vault

log = structlog.get_logger()

# A node's lease runs this much longer for us than for it, which is its time to freeze its VMs.
FENCING_SECONDS = 2
# A connection that has just failed is not tried again for up to a second.
_CALLS_BACK, _CALL_BACK_SECONDS = 4, 0.5
_PROBE_SECONDS = 2
_A_NODE = Actor("node")


@dataclass(frozen=True)
class NodeRegistry:
    database: Database
    clients: NodeClients
    catalog: Catalog
    services: Services
    notifier: Notifier
    vault: Vault
    api_certificate: str
    schedule: Callable[[str], None]

    @property
    def _seconds(self) -> float:
        return self.services.settings.lease_seconds

    async def join(self, profile: NodeProfile, generations: dict[str, int]) -> Admission:
        node_id, allowed = profile.info.id, self.services.settings.allow_new_database

        def admit(tx: Transaction) -> list[str]:
            if (before := nodes.get(tx, node_id)) is None and generations and not allowed:
                raise FailedPreconditionError(
                    "this node holds sandboxes, and the cluster does not know it. If the node was "
                    "removed on purpose, empty its home; otherwise check the database's URL. With "
                    "SPACEBOX_ALLOW_NEW_DATABASE=true on the replicas it joins, and keeps them"
                )
            for other in nodes.find(tx, state="ready"):
                if other.profile.arch != profile.arch:
                    message = f"the cluster's nodes are {other.profile.arch}, not {profile.arch}"
                    raise FailedPreconditionError(message)
            nodes.put(tx, profile)
            record_for_operator(tx, "node.join", node_id, by=_A_NODE, name=profile.name)
            failover.reserve_for_rejoin(tx, node_id)
            if before and before.drain == "exit":
                nodes.change(tx, node_id, drain=None)
            leases.grant(tx, [node_id], node_id, self._seconds + FENCING_SECONDS)
            return _sort_out(tx, placements.on_node(tx, node_id), generations)[0]

        strays = await self.database.write(admit)
        log.info("a node has joined", node=profile.name, address=profile.address)
        self.notifier.announce(NODES)
        _, port = self.services.settings.address
        env_key = self.vault.env.key.hex()
        orphans = sorted(await self.database.read(placements.recovered_with_loss, strays))
        return Admission(
            lease_seconds=self._seconds,
            api_certificate=self.api_certificate,
            api_port=port,
            strays=strays,
            env_key=env_key,
            orphans=orphans,
        )

    async def renew(self, node_id: str) -> bool:
        def extend(tx: Transaction) -> bool:
            if ready := (node := nodes.get(tx, node_id)) is not None and node.state == "ready":
                leases.grant(tx, [node_id], node_id, self._seconds + FENCING_SECONDS)
            return ready

        return await self.database.write(extend)

    async def heartbeat(self, node_id: str, inventory: Inventory) -> HeartbeatReply:
        await self._call_back(node_id)
        reply, doubtful, unsaved = await self.database.write(_judge, node_id, inventory)
        if unsaved and await self._storage_answers():
            doubtful += await self.database.write(_save, node_id)
        if inventory.fresh:
            live = (each.id for each in inventory.reports if each.state not in WITHOUT_VM)
            await asyncio.gather(*map(self.services.policies.enforce, live))
        for sandbox_id in doubtful:
            self.schedule(sandbox_id)
        return replace(reply, pools=await self.services.pools.wanted())

    async def record_uses(self, uses: list[CredentialUse]) -> None:
        await self.services.audit.record_credential_uses(uses)

    async def _call_back(self, node_id: str) -> None:
        """Check that we can reach the node. If not, give it no sandboxes, and tell it why."""
        if (node := await self.database.read(nodes.get, node_id)) is None:
            return
        for _ in range(_CALLS_BACK):
            with suppress(OutageError):
                await self.clients.peer(node).stub(QUERIES).pools()
                return
            await asyncio.sleep(_CALL_BACK_SECONDS)
        await self.database.write(nodes.change, node_id, crowded=True)
        raise OutageError(f"the API can't reach {node.profile.address}; check cluster_advertise")

    async def _storage_answers(self) -> bool:
        with suppress(SpaceboxError, TimeoutError):
            await with_timeout(self.catalog.exists(f"{SNAPSHOTS}probe"), _PROBE_SECONDS)
            return True
        return False

    async def leave(self, node_id: str) -> int:
        def drain(tx: Transaction) -> int:
            if (node := nodes.get(tx, node_id)) and node.drain is None:
                nodes.change(tx, node_id, drain="exit")
                record_for_operator(tx, "node.drain", node_id, by=_A_NODE, name=node.profile.name)
            return len(placements.on_node(tx, node_id))

        remaining = await self.database.write(drain)
        self.notifier.announce(NODES)
        return remaining


def _sort_out(
    tx: Transaction, hosted: list[placements.PlacedSandbox], held: dict[str, int]
) -> tuple[list[str], list[str]]:
    """Split the copies that a node should not have into those to erase and those to set aside."""
    own = {each.id: each for each in hosted}
    others = [each for each in held if each not in own or own[each].generation != held[each]]
    if not others:
        return [], []
    latest = placements.generations(tx, others)
    deleted = placements.asked_to_delete(tx, [each for each in others if each not in latest])

    def is_stale(sandbox_id: str) -> bool:
        if (placed := own.get(sandbox_id)) and not placed.fully_saved:
            return False  # There is no other copy. The node may only have lost count.
        return sandbox_id in deleted or latest.get(sandbox_id, 0) > held[sandbox_id]

    return [e for e in others if is_stale(e)], [e for e in others if not is_stale(e)]


def _judge(
    tx: Transaction, node_id: str, inventory: Inventory
) -> tuple[HeartbeatReply, list[str], bool]:
    """Return the reply, the sandboxes to reconcile, and whether any still has to be stored."""
    if (node := nodes.get(tx, node_id)) is None or node.state != "ready":
        raise OutageError("the node was given up for lost")
    if node.crowded != inventory.crowded:
        nodes.change(tx, node_id, crowded=inventory.crowded)
    nodes.set_templates(tx, node_id, inventory.templates)
    hosted, surplus = [], set(inventory.surplus)
    for each in placements.on_node(tx, node_id):
        if each.id in surplus and each.fully_saved and not each.busy:
            placements.assign(tx, each.id, None)
        else:
            hosted.append(each)
    states = {report.id: report.state for report in inventory.reports}
    for each in hosted:
        if each.halted_by and each.state is State.RUNNING is states.get(each.id):
            sandboxes.set_halted_by(tx, each.id, None)  # It ran on through an upgrade.
    doubtful = [
        each.id
        for each in hosted
        if not each.busy
        and each.state is not states.get(each.id, each.state if each.state in WITHOUT_VM else None)
    ]
    releases = {key for key in inventory.templates if is_stored(key)}
    if releases:
        releases -= templates.needed_digests(tx) | builds.needed_digests(tx)
    held = {report.id: report.generation for report in inventory.reports}
    strays, orphans = _sort_out(tx, hosted, held)
    # A node's snapshots and releases are copies of those in storage, which stay.
    unwanted = snapshots.unwanted(tx, inventory.snapshots)
    deleted = volumes.unwanted(tx, inventory.volumes)
    reply = HeartbeatReply(strays, unwanted, list(releases), orphans=orphans, volumes=deleted)
    return reply, doubtful, any(map(_is_unsaved, hosted))


def _is_unsaved(placed: placements.PlacedSandbox) -> bool:
    """Whether it stopped without reaching storage, because of an outage or a reboot."""
    return placed.state is State.STOPPED and not (placed.fully_saved or placed.busy)


def _save(tx: Transaction, node_id: str) -> list[str]:
    unsaved = filter(_is_unsaved, placements.on_node(tx, node_id))
    return [
        enqueue_operation(tx, each.organization_id, each.id, Action.SAVE).sandbox_id
        for each in unsaved
    ]
