"""Reports whether the server is ready, and the gauges of the whole installation."""

from collections import Counter
from contextlib import suppress

import attrs

from spacebox.config.settings import Settings
from spacebox.model.errors import CapacityError, SpaceboxError
from spacebox.model.node import Gauge, Node
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import MIB, NodeInfo
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import builds, operations, sandboxes, volumes
from spacebox.store.queries.cluster import nodes
from spacebox.util.tasks import with_timeout

# The other metrics matter most when the database hangs, so it must not hold a scrape up.
_TIMEOUT_SECONDS = 3


@attrs.frozen(kw_only=True)
class Health:
    _database: Database
    _node: Node
    _settings: Settings

    async def check_ready(self) -> None:
        """Raise UnavailableError unless the database answers and the disk has space."""
        await self._database.read(sandboxes.state_of, "")
        try:
            await self._node.check_room(self._settings.default_shape)
        except CapacityError as error:
            if error.details.get("resource") == "disk":  # Creates can wait for memory.
                raise

    async def gauges(self) -> list[Gauge]:
        stored: list[Gauge] = []
        with suppress(SpaceboxError, TimeoutError):
            reading = self._database.read(_stored, self._node, self._settings)
            stored = await with_timeout(reading, _TIMEOUT_SECONDS)
        up = Gauge("spacebox_database_up", "Whether the database answered.", bool(stored))
        return [up, *stored, *await self._node.readings()]


def _stored(tx: Transaction, node: Node, settings: Settings) -> list[Gauge]:
    counts = sandboxes.count_by_state(tx)
    states = {each.value: counts.get(each, 0) for each in State if each is not State.DELETED}
    queued, building = len(operations.runners(tx)), len(builds.unfinished(tx))
    volume_uses, volume_bytes = volumes.totals(tx)
    return [
        Gauge("spacebox_sandboxes", "Sandboxes.", states),
        Gauge("spacebox_operations_unfinished", "Operations queued or running.", queued),
        Gauge("spacebox_builds_unfinished", "Builds queued or running.", building),
        Gauge("spacebox_volumes", "Volumes, by how they are held.", volume_uses),
        Gauge("spacebox_volume_bytes", "Volumes' sizes, and what they use.", volume_bytes, "kind"),
        *(_cluster(tx, settings) if settings.role == "api" else _one_host(tx, node.info, settings)),
    ]


def _one_host(tx: Transaction, info: NodeInfo, settings: Settings) -> list[Gauge]:
    count, memory_mib = sandboxes.in_use(tx)
    promised = memory_mib + count * info.vm_overhead_mib
    return _capacity(
        {"used": promised * MIB, "limit": int(info.memory_mib * settings.memory_overcommit) * MIB},
        {"used": count, "limit": settings.max_sandboxes},
    )


def _cluster(tx: Transaction, settings: Settings) -> list[Gauge]:
    known = nodes.find(tx)
    states = Counter("draining" if n.drain and n.state == "ready" else n.state for n in known)
    ready = [node for node in known if node.state == "ready" and not node.drain]
    promised = sum(
        node.used_memory_mib + node.used_sandboxes * node.profile.info.vm_overhead_mib
        for node in ready
    )
    memory = sum(node.profile.info.memory_mib for node in ready) * settings.memory_overcommit
    vcpu = {
        "used": sum(node.used_vcpu for node in ready),
        "limit": sum(node.profile.vcpu for node in ready) * settings.cpu_overcommit,
    }
    live = sum(node.used_sandboxes for node in ready)
    return [
        Gauge("spacebox_nodes", "Nodes.", {s: states[s] for s in ("ready", "draining", "lost")}),
        Gauge("spacebox_capacity_vcpu", "vCPUs promised, and the limit.", vcpu, "kind"),
        *_capacity(
            {"used": promised * MIB, "limit": int(memory) * MIB},
            {"used": live, "limit": len(ready) * settings.max_sandboxes},
        ),
    ]


def _capacity(memory: dict[str, int], live: dict[str, int]) -> list[Gauge]:
    return [
        Gauge("spacebox_capacity_memory_bytes", "Memory promised, and the limit.", memory, "kind"),
        Gauge("spacebox_capacity_sandboxes", "Sandboxes with a VM, and the limit.", live, "kind"),
    ]
