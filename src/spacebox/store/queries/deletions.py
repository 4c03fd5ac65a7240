"""Records of releases and datasets that were deleted, or were begun and may never be finished.

A file is removed only if it has a row here. The row stays while a sandbox or a snapshot still uses
the file, so that the file counts towards the organization's storage.
"""

from collections.abc import Collection

import sqlalchemy as sa

from spacebox.store import pruning
from spacebox.store.database import Transaction, among
from spacebox.store.tables import deletions, sandboxes, snapshots


def record(tx: Transaction, organization_id: str, key: str, size_bytes: int | None) -> None:
    this = {"organization_id": organization_id, "key": key}
    known = tx.scalar(deletions.delete().filter_by(**this).returning(deletions.c.size_bytes))
    tx.execute(deletions.insert(), this | {"size_bytes": size_bytes or known or 0, "done": False})


def count_while_used(tx: Transaction, organization_id: str, key: str, size_bytes: int) -> None:
    """Count a pulled image as storage while a sandbox or a snapshot uses it."""
    this = {"organization_id": organization_id, "key": key}
    if tx.scalar(sa.select(deletions.c.key).filter_by(**this)) is None:
        tx.execute(deletions.insert(), this | {"size_bytes": size_bytes, "done": True})


def pending(tx: Transaction) -> set[str]:
    return set(tx.scalars(sa.select(deletions.c.key).where(~deletions.c.done)))


def finish(tx: Transaction, keys: Collection[str]) -> None:
    tx.execute(deletions.update().where(among(tx, deletions.c.key, keys)).values(done=True))


def reset_all(tx: Transaction) -> None:
    """Mark every deletion as pending. A backup copies files before it copies the database."""
    tx.execute(deletions.update().values(done=False))


def sizes_in_use(tx: Transaction, organization_id: str) -> dict[str, int]:
    """Return the sizes of the deleted files that the organization still uses."""
    query = sa.select(deletions).filter_by(organization_id=organization_id)
    sizes = {row.key: row.size_bytes for row in tx.execute(query.where(deletions.c.size_bytes > 0))}
    held = in_use(tx, organization_id) if sizes else set()
    return {key: size for key, size in sizes.items() if key in held}


def in_use(tx: Transaction, organization_id: str) -> set[str]:
    """Return the digests and keys that the organization's sandboxes and snapshots use."""
    box, snap, keys = sandboxes.c, snapshots.c, set()
    query = sa.select(box.release, box.template_digest, box.datasets)
    for row in tx.execute(query.filter_by(organization_id=organization_id)):
        keys |= {row.release, row.template_digest, *(each["key"] for each in row.datasets or ())}
    taken = sa.select(snap.template_digest, snap.datasets).where(snap.state != "failed")
    for digest, mounted in tx.execute(taken.filter_by(organization_id=organization_id)):
        keys |= {digest, *(mounted or ())}
    return keys - {None}


def prune(tx: Transaction) -> int:
    count, done = 0, deletions.c.done
    for owner in tx.scalars(sa.select(deletions.c.organization_id).where(done).distinct()).all():
        unused = ~among(tx, deletions.c.key, sizes_in_use(tx, owner).keys())
        count += pruning.delete_batch(
            tx, deletions, done, deletions.c.organization_id == owner, unused
        )
        if count >= pruning.BATCH:
            break
    return count
