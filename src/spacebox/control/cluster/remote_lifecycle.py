"""Lifecycle calls: each goes to the sandbox's node with a token, and storage is kept in step."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import structlog

from spacebox.control.accounts import quotas
from spacebox.control.cluster import failover
from spacebox.control.cluster.node_clients import NodeClients, locate
from spacebox.control.cluster.scheduler import Scheduler, compatibility_of, node_lost
from spacebox.control.sandboxes.placement import make_room
from spacebox.control.snapshots.service import begin_snapshot
from spacebox.model.cluster import FencingToken, NodeRecord
from spacebox.model.errors import NotFoundError, OutageError, SpaceboxError, UnavailableError
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.network.rules import EgressConfig
from spacebox.model.node import Lifecycle, NodeQueries
from spacebox.model.operations import Operation
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY
from spacebox.model.sandbox.spec import BootInfo, SandboxConfig, Shape, SnapshotInfo, VolumeMounts
from spacebox.model.volumes import VolumeRelease
from spacebox.rpc.services import LIFECYCLE, QUERIES
from spacebox.store.database import Transaction
from spacebox.store.queries import operations, sandboxes, snapshots
from spacebox.store.queries.cluster import leases, placements

log = structlog.get_logger()


@dataclass(frozen=True)
class _Claim:
    """The operation that this replica is running on a sandbox, and the node to run it on."""

    sandbox: Sandbox
    operation: Operation
    node: NodeRecord
    lifecycle: Lifecycle
    queries: NodeQueries


@dataclass(frozen=True)
class RemoteLifecycle:
    """Implements `Lifecycle` and `Hosting` for a cluster."""

    clients: NodeClients
    placement: Scheduler
    server_id: str
    read_egress: Callable[[Sandbox], Awaitable[EgressConfig]]

    def place(
        self, tx: Transaction, sandbox: Sandbox, policy: NetworkPolicy, *, cold: bool = False
    ) -> str:
        return self.placement.choose(tx, sandbox, policy, cold=cold)

    def check_could_fit(self, shape: Shape) -> None:
        """`place` reports this too."""

    def is_alive(self, tx: Transaction, server_id: str) -> bool:
        return leases.holder_of(tx, server_id) is not None

    async def create(
        self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig
    ) -> BootInfo:
        boot = await (await self._claim(sandbox_id)).lifecycle.create(sandbox_id, config, egress)
        if config.snapshot_id:
            await self._record_durable(sandbox_id, config.snapshot_id, fully_saved=False)
        return boot

    async def start(self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig) -> BootInfo:
        return await (await self._claim(sandbox_id)).lifecycle.start(sandbox_id, config, egress)

    async def restore(
        self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig
    ) -> BootInfo:
        return await (await self._claim(sandbox_id)).lifecycle.restore(sandbox_id, config, egress)

    async def pause(self, sandbox_id: str) -> None:
        await (await self._claim(sandbox_id)).lifecycle.pause(sandbox_id)

    async def resume(self, sandbox_id: str, config: SandboxConfig) -> None:
        await (await self._claim(sandbox_id)).lifecycle.resume(sandbox_id, config)

    async def resize(self, sandbox_id: str, config: SandboxConfig) -> Shape | None:
        return await (await self._claim(sandbox_id)).lifecycle.resize(sandbox_id, config)

    async def release_volumes(
        self, sandbox_id: str, release: VolumeRelease, *, flush: bool
    ) -> dict[str, int]:
        sandbox, node = await self.clients.database.read(locate, sandbox_id)
        if sandbox and node is None and sandbox.placement.durable_id is None:
            return {}  # Its create lost its node, so it has written nothing.
        claim = await self._claim(sandbox_id)
        try:
            return await claim.lifecycle.release_volumes(sandbox_id, release, flush=flush)
        finally:
            await self._note_stopped(claim)

    async def suspend(self, sandbox_id: str) -> None:
        claim = await self._claim(sandbox_id)
        await claim.lifecycle.suspend(sandbox_id)
        try:
            await self._store(claim)
        except OutageError:
            raise
        except SpaceboxError as error:
            egress = await self.read_egress(claim.sandbox)
            await claim.lifecycle.restore(sandbox_id, claim.sandbox.config, egress)
            if claim.operation.arguments.was_paused:
                await claim.lifecycle.pause(sandbox_id)
            raise UnavailableError(f"it could not be stored, so it runs on: {error}") from error

    async def stop(self, sandbox_id: str, *, flush: bool) -> None:
        """Unlike a suspend, it can't be undone. If storage is away, the disk stays on its node."""
        claim = await self._claim(sandbox_id)
        await claim.lifecycle.stop(sandbox_id, flush=flush)
        await self.clients.database.write(placements.change, sandbox_id, fully_saved=False)
        try:
            await self.save(sandbox_id)
        except OutageError:
            raise
        except SpaceboxError as error:
            log.warning(
                "a stopped sandbox is not in storage", sandbox_id=sandbox_id, why=str(error)
            )

    async def snapshot(
        self,
        sandbox_id: str,
        snapshot_id: str,
        *,
        shared: bool,
        memory: bool,
        volumes: VolumeMounts,
    ) -> SnapshotInfo:
        claim = await self._claim(sandbox_id)
        taken = await claim.lifecycle.snapshot(
            sandbox_id, snapshot_id, shared=shared, memory=memory, volumes=volumes
        )

        def record(tx: Transaction) -> None:
            self._check_claim(tx, sandbox_id)
            if snapshot := snapshots.get(tx, snapshot_id):  # Before a recovery can depend on it.
                quotas.check_snapshot(tx, snapshot, taken.size_bytes)
            snapshots.change(tx, snapshot_id, compatibility=compatibility_of(tx, claim.sandbox))
            snapshots.change(tx, snapshot_id, **vars(taken))
            if not claim.sandbox.placement.fully_saved:
                placements.set_durable(tx, sandbox_id, snapshot_id, fully_saved=False)

        await self.clients.database.write(record)
        return taken

    async def roll_back(self, sandbox_id: str, snapshot_id: str, *, must_wake: bool) -> None:
        claim = await self._claim(sandbox_id)
        await claim.lifecycle.roll_back(sandbox_id, snapshot_id, must_wake=must_wake)
        await self._record_durable(sandbox_id, snapshot_id, fully_saved=True)

    async def delete(self, sandbox_id: str) -> None:
        """A node that is lost erases its copy when it returns."""
        _, node = await self.clients.database.read(locate, sandbox_id)
        if node and node.state == "ready":
            await (await self._claim(sandbox_id, needs_copy=False)).lifecycle.delete(sandbox_id)

    async def save(self, sandbox_id: str) -> None:
        claim = await self._claim(sandbox_id)
        if await claim.queries.report(sandbox_id):
            await self._store(claim)
        else:  # Its create failed, or its node has lost it.
            await self.clients.database.write(failover.fall_back, claim.sandbox)

    async def vacate(self, sandbox_id: str) -> None:
        if (await self._claim(sandbox_id)).node.drain is None:
            return  # A replica died after it had chosen another.
        await self.suspend(sandbox_id)

        def reassign(tx: Transaction) -> None:
            self._check_claim(tx, sandbox_id)
            sandbox = sandboxes.get(tx, sandbox_id)
            assert sandbox
            make_room(tx, self, sandbox)

        await self.clients.database.write(placements.change, sandbox_id, displaced=True)
        await self.clients.database.write(reassign)

    async def _note_stopped(self, claim: _Claim) -> None:
        """A release stops it even if storage is away. A copy with memory is then out of date."""
        sandbox_id = claim.sandbox.id

        def record(tx: Transaction) -> None:
            self._check_claim(tx, sandbox_id)
            placements.change(tx, sandbox_id, fully_saved=False)

        if claim.sandbox.placement.fully_saved:
            report = await claim.queries.report(sandbox_id)
            if report and report.state in WITHOUT_MEMORY:
                await self.clients.database.write(record)

    async def _store(self, claim: _Claim) -> None:
        """Put a copy in storage. Its row comes first, so that storage holds nothing unrecorded."""
        sandbox, database = claim.sandbox, self.clients.database
        copy_id = await database.write(begin_snapshot, sandbox, "rest")
        try:
            taken = await claim.lifecycle.snapshot(
                sandbox.id, copy_id, shared=False, memory=True, volumes=()
            )
        except SpaceboxError as error:
            if not isinstance(error, OutageError):  # Then the node may be storing it still.
                await database.write(snapshots.change, copy_id, state="deleting")
            raise

        def record(tx: Transaction) -> None:
            self._check_claim(tx, sandbox.id)
            compatibility = compatibility_of(tx, sandbox)
            snapshots.change(tx, copy_id, state="ready", compatibility=compatibility, **vars(taken))
            placements.set_durable(tx, sandbox.id, copy_id, fully_saved=True)

        await database.write(record)
        with suppress(SpaceboxError):  # The node has the sandbox itself, and needs no second copy.
            await claim.queries.delete_snapshot(copy_id)

    async def _record_durable(
        self, sandbox_id: str, snapshot_id: str, *, fully_saved: bool
    ) -> None:
        def record(tx: Transaction) -> None:
            self._check_claim(tx, sandbox_id)
            placements.set_durable(tx, sandbox_id, snapshot_id, fully_saved=fully_saved)

        await self.clients.database.write(record)

    async def _claim(self, sandbox_id: str, *, needs_copy: bool = True) -> _Claim:
        def read(tx: Transaction) -> tuple[Operation, Sandbox | None, NodeRecord | None]:
            return self._check_claim(tx, sandbox_id), *locate(tx, sandbox_id)

        def assign_node(tx: Transaction) -> tuple[Operation, Sandbox | None, NodeRecord | None]:
            _, sandbox, node = read(tx)
            if sandbox and node is None:
                chosen = self.placement.choose(tx, sandbox, DENY_ALL, vm=False)
                placements.assign(tx, sandbox_id, chosen)
            return read(tx)

        operation, sandbox, node = await self.clients.database.read(read)
        if sandbox and node is None:
            operation, sandbox, node = await self.clients.database.write(assign_node)
        if sandbox is None:
            raise NotFoundError("there is no such sandbox", resource="sandbox")
        if node is None or node.state == "lost":
            raise node_lost()
        where, peer = sandbox.placement, self.clients.peer(node)
        source = where.durable_id if where.fully_saved and needs_copy else None
        token = FencingToken(
            sandbox_id=sandbox.id,
            config=sandbox.config,
            generation=where.generation,
            position=operation.position,
            attempt=operation.attempt,
            durable_id=source,
        )
        return _Claim(sandbox, operation, node, peer.stub(LIFECYCLE, token), peer.stub(QUERIES))

    def _check_claim(self, tx: Transaction, sandbox_id: str) -> Operation:
        """Return the operation that we are running, or raise if another replica has taken it."""
        queue = operations.unfinished(tx, sandbox_id)
        if not queue or queue[0].runner != self.server_id:
            raise OutageError("the operation was taken over")
        return queue[0]
