"""Volumes, and the holds that sandboxes have on them. Nodes hold the files."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, Action, State
from spacebox.model.sandbox.spec import MIB, VolumeMount
from spacebox.model.volumes import Holder, Volume
from spacebox.store import pruning
from spacebox.store.database import Transaction, among
from spacebox.store.tables import operations, sandboxes, snapshots, volume_holds, volumes

_EXISTS = volumes.c.state.in_(["creating", "ready"])
# Built once, because each create with a volume runs them.
_BY_ID = sa.select(volumes).where(volumes.c.id == sa.bindparam("id"))
_BY_NAME = sa.select(volumes).where(
    _EXISTS,
    volumes.c.organization_id == sa.bindparam("owner"),
    volumes.c.name == sa.bindparam("name"),
)
_HOLDS = sa.select(volume_holds.c.volume_id, volume_holds.c.writes).where(
    volume_holds.c.sandbox_id == sa.bindparam("sandbox")
)
_HOLDERS = (
    sa.select(
        *(sandboxes.c[name] for name in ("id", "name", "state", "internal")),
        *(volume_holds.c[name] for name in ("path", "mode", "writes")),
    )
    .join_from(volume_holds, sandboxes)
    .where(volume_holds.c.volume_id == sa.bindparam("volume"))
    .order_by(sandboxes.c.id)
)
_WRITER = _HOLDERS.where(volume_holds.c.writes)


def insert(tx: Transaction, volume: Volume) -> None:
    tx.execute(volumes.insert(), asdict(volume))


def get(tx: Transaction, volume_id: str) -> Volume | None:
    return next(_all(tx, _BY_ID, {"id": volume_id}), None)


def named(tx: Transaction, organization_id: str, name: str) -> Volume | None:
    return next(_all(tx, _BY_NAME, {"owner": organization_id, "name": name}), None)


def page(tx: Transaction, organization_id: str, after: str | None, limit: int) -> list[Volume]:
    query = sa.select(volumes).filter_by(organization_id=organization_id)
    query = query.where(_EXISTS, volumes.c.id > (after or ""))
    return list(_all(tx, query.order_by(volumes.c.id).limit(limit)))


def in_state(tx: Transaction, *states: str) -> list[Volume]:
    return list(_all(tx, sa.select(volumes).where(volumes.c.state.in_(states))))


def count(tx: Transaction, organization_id: str) -> int:
    own = volumes.c.organization_id == organization_id
    return tx.execute(sa.select(sa.func.count()).where(own, _EXISTS)).scalar_one()


def change(tx: Transaction, /, volume_id: str, **changes: Any) -> None:
    tx.execute(volumes.update().filter_by(id=volume_id), changes)


def unwanted(tx: Transaction, ids: Collection[str]) -> list[str]:
    """Return those of these volumes that a node need not keep a copy of."""
    wanted = sa.select(volumes.c.id).where(among(tx, volumes.c.id, ids), _EXISTS)
    return list(set(ids) - set(tx.scalars(wanted))) if ids else []


def prune(tx: Transaction, before: float) -> int:
    gone = volumes.c.state == "deleted", volumes.c.deleted_at < before
    return pruning.delete_batch(tx, volumes, *gone)


def add_hold(tx: Transaction, sandbox_id: str, mount: VolumeMount, *, writes: bool) -> None:
    row = {"volume_id": mount.volume_id, "path": mount.path, "mode": mount.mode, "writes": writes}
    tx.execute(volume_holds.insert(), row | {"sandbox_id": sandbox_id})


def drop_holds(tx: Transaction, sandbox_id: str, volume_ids: Collection[str]) -> None:
    chosen = volume_holds.c.volume_id.in_(volume_ids)
    tx.execute(volume_holds.delete().filter_by(sandbox_id=sandbox_id).where(chosen))


def held_by(tx: Transaction, sandbox_id: str) -> dict[str, bool]:
    """Return the volumes that it holds, each with whether it may write."""
    return {row.volume_id: row.writes for row in tx.execute(_HOLDS, {"sandbox": sandbox_id})}


def holders(tx: Transaction, volume_id: str, *, only_writer: bool = False) -> list[Holder]:
    rows = tx.execute(_WRITER if only_writer else _HOLDERS, {"volume": volume_id})
    return [Holder._make(row)._replace(state=State(row.state)) for row in rows]


def idle_holders_without_memory(tx: Transaction, failed_before: float) -> dict[str, str]:
    """Return the sandboxes that should have released their volumes, with their organizations.

    One whose release has failed since `failed_before` is left out.
    """
    ended = operations.c.completed_at
    has_just_failed = (
        (operations.c.action == Action.RELEASE)
        & (operations.c.state == "failed")
        & (ended > failed_before)
    )
    query = sa.select(sandboxes.c.id, sandboxes.c.organization_id).where(
        sandboxes.c.state.in_(list(WITHOUT_MEMORY)),
        sandboxes.c.id.in_(sa.select(volume_holds.c.sandbox_id)),
        ~sa.exists().where(
            operations.c.sandbox_id == sandboxes.c.id, ended.is_(None) | has_just_failed
        ),
    )
    return {row.id: row.organization_id for row in tx.execute(query)}


def mounted_by(tx: Transaction, volume: Volume) -> list[str]:
    """Return the sandboxes that hold it, or that will take it again when they start."""
    held = {holder.sandbox_id for holder in holders(tx, volume.id)}
    for sandbox_id, mount in _mounts(tx, sandboxes, volume.organization_id):
        if mount.volume_id == volume.id and not mount.private and mount.mode != "cow":
            held.add(sandbox_id)
    return sorted(held)


def storage_bytes(tx: Transaction, organization_id: str) -> tuple[int, int]:
    """Return the size of its volumes, and of the copies that its sandboxes and snapshots keep.

    A snapshot's copy of a writable volume is part of that snapshot's size.
    """
    query = sa.select(volumes).filter_by(organization_id=organization_id).where(_EXISTS)
    named = list(_all(tx, query))
    live = [mount for _, mount in _mounts(tx, sandboxes, organization_id)]
    saved = [mount for _, mount in _mounts(tx, snapshots, organization_id)]
    # Any number of readers share one file for each version.
    read = {
        (m.volume_id, m.version): m.size_mib for m in live + saved if not m.writes and m.version
    }
    outdated = read.keys() - {(volume.id, volume.version) for volume in named}
    copies = sum(m.size_mib for m in live if m.writes and m.private) + sum(
        map(read.__getitem__, outdated)
    )
    return sum(volume.size_mib for volume in named) * MIB, copies * MIB


def totals(tx: Transaction) -> tuple[dict[str, int], dict[str, int]]:
    """Count all organizations' volumes by their use, and sum their sizes in bytes."""
    sums = sa.func.count(), sa.func.sum(volumes.c.size_mib), sa.func.sum(volumes.c.used_bytes)
    count, size_mib, used = tx.execute(sa.select(*sums).where(_EXISTS)).one()
    held = sa.select(volume_holds.c.writes, sa.func.count(volume_holds.c.volume_id.distinct()))
    by_use = dict(tx.execute(held.group_by(volume_holds.c.writes)).tuples().all())
    writing, reading = by_use.get(True, 0), by_use.get(False, 0)
    uses = {"free": count - writing - reading, "writing": writing, "reading": reading}
    return uses, {"size": int(size_mib or 0) * MIB, "used": int(used or 0)}


def _mounts(
    tx: Transaction, table: sa.Table, organization_id: str
) -> Iterator[tuple[str, VolumeMount]]:
    query = sa.select(table.c.id, table.c.volumes).filter_by(organization_id=organization_id)
    for row in tx.execute(query.where(table.c.volumes.is_not(None))):
        yield from ((row.id, VolumeMount(**each)) for each in row.volumes)


def _all(
    tx: Transaction, query: sa.Select[Any], values: dict[str, str] | None = None
) -> Iterator[Volume]:
    return iter([Volume(**row._mapping) for row in tx.execute(query, values)])
