"""What a node counts and measures of its own host."""

import shutil
from collections import Counter as Totals
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Literal, get_args

from prometheus_client import Counter

from spacebox.host import memory
from spacebox.model.network.traffic import TrafficKind, Verdict
from spacebox.model.node import Gauge
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import MIB, PoolSpec, SandboxReport

PoolResult = Literal["hit", "miss", "no_pool"]

_POOL_REQUESTS = Counter(
    "spacebox_warm_pool_requests", "Creates from a template, by what their pool had.", ("result",)
)
_DECISIONS = Counter(
    "spacebox_egress_decisions", "The gateway's decisions.", ("verdict", "protocol")
)
_STATES = (State.RUNNING, State.PAUSED, State.SUSPENDED, State.STOPPED, State.FAILED)


def count_pool_request(result: PoolResult | None) -> None:
    """Each series is there from the start, or a rate would miss its first event."""
    for each in get_args(PoolResult):
        _POOL_REQUESTS.labels(each).inc(each == result)


def count_decisions(before: Mapping[str, int], now: Mapping[str, int]) -> None:
    """Add a gateway's new decisions to the metrics. Only our own labels are used."""
    for verdict, protocol in product(get_args(Verdict), get_args(TrafficKind)):
        kind = f"{verdict} {protocol}"
        _DECISIONS.labels(verdict, protocol).inc(max(0, now.get(kind, 0) - before.get(kind, 0)))


def of_host(
    directory: Path,
    reports: list[SandboxReport],
    pools: list[tuple[PoolSpec, int]],
    gateway_answers: bool,
) -> list[Gauge]:
    held = Totals(report.state for report in reports)
    warm = {"ready": sum(n for _, n in pools), "least": sum(spec.least for spec, _ in pools)}
    disk, available = shutil.disk_usage(directory).free, memory.available_mib() * MIB
    return [
        Gauge("spacebox_node_sandboxes", "On this host.", {s.value: held[s] for s in _STATES}),
        Gauge("spacebox_warm_pool_vms", "Ready in all pools, and their least.", warm, "kind"),
        Gauge("spacebox_node_disk_free_bytes", "On the home's filesystem.", disk),
        Gauge("spacebox_node_memory_available_bytes", "As the kernel reckons it.", available),
        Gauge("spacebox_gateway_up", "Whether the gateway answered.", gateway_answers),
    ]
