"""A cluster's nodes, and the search for one with capacity."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from spacebox.model.cluster import NodeProfile, NodeRecord
from spacebox.model.sandbox.lifecycle import WITHOUT_VM, State
from spacebox.store.database import Transaction
from spacebox.store.tables import node_templates, nodes, sandboxes

_PROFILE = TypeAdapter(NodeProfile)
# A node with the template wins against one whose memory is up to this much emptier.
_TEMPLATE_BONUS = 0.25


@dataclass(frozen=True)
class Constraints:
    """What a node must offer, and what makes it preferable. The fields are SQL parameters."""

    vcpu: int = 0
    memory_mib: int = 0
    vms: int = 0
    compatibility: str | None = None
    hardware_only: bool = False
    network: bool = False
    template: str = ""
    preferred: str | None = None
    # If set, `preferred` is the only choice, even if it is being drained.
    pinned: bool = False


@dataclass(frozen=True)
class OvercommitLimits:
    memory_ratio: float
    cpu_ratio: float
    sandboxes: int


def _statements() -> tuple[sa.Select[Any], sa.Select[Any], sa.Update]:
    """Build the statements once: each create runs them, and building costs more than running."""
    node, param = nodes.c, sa.bindparam
    compatibility, pinned = param("compatibility", type_=sa.Text), param("pinned", type_=sa.Boolean)
    vms, is_preferred = node.used_sandboxes + param("vms"), node.id == param("preferred")
    suitable = sa.select(node.id).where(
        node.state == "ready",
        sa.or_(sa.and_(pinned, is_preferred), sa.and_(~pinned, node.drain.is_(None))),
        node.compatibility == sa.func.coalesce(compatibility, node.compatibility),
        sa.or_(~param("hardware_only", type_=sa.Boolean), node.accelerator == "kvm"),
        sa.or_(~param("network", type_=sa.Boolean), node.networked),
    )
    limit = node.memory_mib * param("memory_ratio", type_=sa.Double)
    memory = node.used_memory_mib + param("memory_mib") + vms * node.vm_overhead_mib
    cached = sa.select(node_templates.c.node_id).filter_by(template=param("template"))
    score = (
        sa.case((is_preferred, 2.0), else_=0.0)
        + sa.case((node.id.in_(cached), _TEMPLATE_BONUS), else_=0.0)
        - memory / limit
    )
    has_capacity = (
        ~node.crowded
        & (memory <= limit)
        & (node.used_vcpu + param("vcpu") <= node.vcpu * param("cpu_ratio", type_=sa.Double))
        & (vms <= param("sandboxes"))
    )
    best = (
        suitable.where(has_capacity | (param("vms") == 0)).order_by(score.desc(), node.id).limit(1)
    )

    has_vm = sandboxes.c.state.in_([sa.literal(s.value) for s in State if s not in WITHOUT_VM])

    def total(of: Any) -> Any:
        query = sa.select(sa.func.coalesce(of, 0))
        return query.where(sandboxes.c.node_id == param("node"), has_vm).scalar_subquery()

    counts = {
        "used_sandboxes": total(sa.func.count()),
        "used_vcpu": total(sa.func.sum(sandboxes.c.vcpu)),
        "used_memory_mib": total(sa.func.sum(sandboxes.c.memory_mib)),
    }
    return suitable.limit(1), best, nodes.update().where(node.id == param("node")).values(counts)


_SUITABLE, _BEST, _RECOUNT = _statements()
_BY_ID = sa.select(nodes).where(nodes.c.id == sa.bindparam("id"))


def best(tx: Transaction, constraints: Constraints, limits: OvercommitLimits) -> str | None:
    found: str | None = tx.scalar(_BEST, vars(constraints) | vars(limits))
    return found


def any_suitable(tx: Transaction, constraints: Constraints) -> bool:
    """Whether any node meets the constraints, ignoring capacity."""
    return tx.scalar(_SUITABLE, vars(constraints)) is not None


def any_is_large_enough(
    tx: Transaction, constraints: Constraints, limits: OvercommitLimits
) -> bool:
    """Whether any suitable node would have the capacity if it were empty."""
    node, param = nodes.c, sa.bindparam
    memory = node.memory_mib * param("memory_ratio", type_=sa.Double) - node.vm_overhead_mib
    vcpu = node.vcpu * param("cpu_ratio", type_=sa.Double)
    query = _SUITABLE.where(memory >= param("memory_mib"), vcpu >= param("vcpu"))
    return tx.scalar(query, vars(constraints) | vars(limits)) is not None


def recount(tx: Transaction, node_id: str | None) -> None:
    """Recompute a node's usage. Call this whenever one of its sandboxes gains or loses a VM."""
    if node_id:
        tx.execute(_RECOUNT, {"node": node_id})


def put(tx: Transaction, profile: NodeProfile) -> None:
    info = profile.info
    row = {
        "info": _PROFILE.dump_python(profile, mode="json"),
        "name": profile.name,
        "vcpu": profile.vcpu,
        "compatibility": profile.compatibility,
        "accelerator": info.accelerator,
        "memory_mib": info.memory_mib,
        "vm_overhead_mib": info.vm_overhead_mib,
        "networked": info.network_obstacle is None,
        "state": "ready",
        "joined_at": time.time(),
    }
    if not tx.execute(nodes.update().filter_by(id=info.id), row).rowcount:
        unused = dict.fromkeys(("used_vcpu", "used_memory_mib", "used_sandboxes"), 0)
        tx.execute(nodes.insert(), {"id": info.id, "crowded": False, **row, **unused})


def get(tx: Transaction, node_id: str | None) -> NodeRecord | None:
    row = tx.execute(_BY_ID, {"id": node_id}).first() if node_id else None
    return _node(row) if row else None


def find(tx: Transaction, /, **equal: str) -> list[NodeRecord]:
    return [_node(row) for row in tx.execute(sa.select(nodes).filter_by(**equal).order_by("id"))]


def change(tx: Transaction, /, node_id: str, **changes: Any) -> None:
    tx.execute(nodes.update().filter_by(id=node_id), changes)


def delete(tx: Transaction, node_id: str) -> None:
    tx.execute(nodes.delete().filter_by(id=node_id))


def set_templates(tx: Transaction, node_id: str, keys: Collection[str]) -> None:
    own = node_templates.c.node_id == node_id
    if set(keys) != set(tx.scalars(sa.select(node_templates.c.template).where(own))):
        tx.execute(node_templates.delete().where(own))
        if rows := [{"node_id": node_id, "template": key} for key in set(keys)]:
            tx.execute(node_templates.insert(), rows)


def _node(row: Any) -> NodeRecord:
    return NodeRecord(
        profile=_PROFILE.validate_python(row.info),
        state=row.state,
        drain=row.drain,
        crowded=row.crowded,
        used_vcpu=row.used_vcpu,
        used_memory_mib=row.used_memory_mib,
        used_sandboxes=row.used_sandboxes,
        joined_at=row.joined_at,
    )
