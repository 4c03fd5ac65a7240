"""Builds and their logs."""

import time
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from spacebox.model.records import Build, BuildLogEntry, BuildState
from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.queries import audit
from spacebox.store.tables import build_logs, builds, templates

_DESCRIBED = sa.select(*(builds.c[each.name] for each in fields(Build)))
_UNFINISHED = builds.c.completed_at.is_(None)


def insert(tx: Transaction, build: Build, request: bytes, bases: list[str]) -> None:
    row: dict[str, Any] = {"id": build.id, "template_id": build.template_id, "state": build.state}
    row |= {"created_at": build.created_at, "request": request, "bases": bases}
    tx.execute(builds.insert(), row)


def get(tx: Transaction, build_id: str) -> Build | None:
    return next(iter(_all(tx, _DESCRIBED.filter_by(id=build_id))), None)


def page(tx: Transaction, template_id: str, before: str | None, limit: int) -> list[Build]:
    query = _DESCRIBED.filter_by(template_id=template_id)
    if before:
        query = query.where(builds.c.id < before)
    return _all(tx, query.order_by(builds.c.id.desc()).limit(limit))


def unfinished(tx: Transaction, organization_id: str | None = None) -> list[Build]:
    query = _DESCRIBED.join(templates).where(_UNFINISHED).order_by(builds.c.id)
    if organization_id:
        query = query.where(templates.c.organization_id == organization_id)
    return _all(tx, query)


def needed_digests(tx: Transaction) -> set[str]:
    found = tx.scalars(sa.select(builds.c.bases).where(_UNFINISHED))
    return {digest for bases in found for digest in bases}


def add_needed(tx: Transaction, build_id: str, digest: str) -> None:
    bases = tx.scalar(sa.select(builds.c.bases).filter_by(id=build_id)) or []
    tx.execute(builds.update().filter_by(id=build_id).values(bases=[*bases, digest]))


def claim(tx: Transaction, build_id: str) -> bytes | None:
    """Mark the build as running and return its sealed request, or None if it has ended."""
    update = builds.update().filter_by(id=build_id).where(_UNFINISHED).values(state="running")
    request: bytes | None = tx.scalar(update.returning(builds.c.request))
    return request


def finish(tx: Transaction, /, build_id: str, state: BuildState, **outcome: str | None) -> bool:
    """Record the outcome. Return False if the build had already ended."""
    update = builds.update().filter_by(id=build_id).where(_UNFINISHED)
    values = update.values(state=state, request=None, completed_at=time.time(), **outcome)
    if (template_id := tx.scalar(values.returning(builds.c.template_id))) is None:
        return False
    template = tx.execute(sa.select(templates).filter_by(id=template_id)).one()
    ended: dict[str, Any] = {"build_id": build_id, "state": state, "digest": outcome.get("digest")}
    audit.record(tx, template.organization_id, "template.build_end", template.name, **ended)
    return True


def append_log(tx: Transaction, build_id: str, text: str) -> None:
    grown = builds.update().values(log_size=builds.c.log_size + len(text.encode()))
    if tx.execute(grown.filter_by(id=build_id)).rowcount:
        last = sa.select(sa.func.max(build_logs.c.sequence)).filter_by(build_id=build_id)
        row = {"build_id": build_id, "sequence": (tx.scalar(last) or 0) + 1, "text": text}
        tx.execute(build_logs.insert(), row | {"created_at": time.time()})


def log(tx: Transaction, build_id: str, after: int, limit: int) -> list[BuildLogEntry]:
    query = sa.select(build_logs.c.sequence, build_logs.c.text, build_logs.c.created_at).filter_by(
        build_id=build_id
    )
    later = build_logs.c.sequence > sa.literal(after, sa.BigInteger)
    query = query.where(later).order_by(build_logs.c.sequence)
    return [BuildLogEntry(**row._mapping) for row in tx.execute(query.limit(limit))]


def prune(tx: Transaction, before: float) -> int:
    """Delete the logs first, because one build's log may take many batches."""
    old = builds.c.completed_at < before
    old_logs = build_logs.c.build_id.in_(sa.select(builds.c.id).where(old))
    count = pruning.delete_batch(tx, build_logs, old_logs)
    return count if count == pruning.BATCH else count + pruning.delete_batch(tx, builds, old)


def _all(tx: Transaction, query: sa.Select[Any]) -> list[Build]:
    return [Build(**row._mapping) for row in tx.execute(query)]
