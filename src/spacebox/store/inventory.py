"""Lists what the database refers to, for comparison with the files in a home or in storage."""

import sqlalchemy as sa

from spacebox.model.cluster import SNAPSHOTS, TEMPLATES, VOLUMES
from spacebox.model.sandbox.lifecycle import State
from spacebox.store.database import Transaction
from spacebox.store.queries import builds, deletions, templates
from spacebox.store.tables import (
    datasets,
    organizations,
    sandboxes,
    snapshots,
    template_releases,
    upgrade_steps,
    volumes,
)

_FIRST_START = "first_start"


def is_new(tx: Transaction) -> bool:
    """Whether no server has ever started on this database. It may already hold API keys."""
    waiting = tx.execute(sa.select(upgrade_steps).filter_by(name=_FIRST_START)).first()
    return bool(waiting) or not tx.execute(sa.select(organizations.c.id).limit(1)).first()


def record_start(tx: Transaction) -> None:
    tx.execute(upgrade_steps.delete().filter_by(name=_FIRST_START))


def known(tx: Transaction) -> set[str]:
    """Return all ids of snapshots and volumes, release digests and dataset keys, in any state."""
    keys = templates.needed_digests(tx) | builds.needed_digests(tx) | deletions.pending(tx)
    return keys | set(tx.scalars(sa.union(sa.select(snapshots.c.id), sa.select(volumes.c.id))))


def finished_bundles(tx: Transaction) -> set[str]:
    """Return the names of the bundles that storage must have."""
    stored = {f"{VOLUMES}{volume_id}/{version}" for volume_id, version in _written_volumes(tx)}
    return _immutable(tx) | stored


def _written_volumes(tx: Transaction) -> list[tuple[str, int]]:
    query = sa.select(volumes.c.id, volumes.c.version).filter_by(state="ready")
    return list(tx.execute(query.where(volumes.c.version > 0)).tuples())


def _immutable(tx: Transaction) -> set[str]:
    ready = sa.select(snapshots.c.id).filter_by(state="ready")
    uploaded = sa.select(datasets.c.key).where(datasets.c.size_bytes.is_not(None))
    keys = tx.scalars(sa.union(sa.select(template_releases.c.digest), uploaded))
    return {SNAPSHOTS + each for each in tx.scalars(ready)} | {TEMPLATES + each for each in keys}


def folders(tx: Transaction) -> set[str]:
    """Return the folders that a single server's home must have."""
    booted = sandboxes.c.runtime.is_not(None), sandboxes.c.state != State.DELETING
    ids = tx.scalars(sa.select(sandboxes.c.id).where(*booted)).all()
    written = {VOLUMES + volume_id for volume_id, _ in _written_volumes(tx)}
    return _immutable(tx) | written | {f"sandboxes/{each}" for each in ids}
