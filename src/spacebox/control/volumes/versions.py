"""Makes what a writer leaves its volume's next version. All runs in the caller's transaction."""

import time

from spacebox.control.ownership import owned_volume
from spacebox.control.volumes import holds
from spacebox.model.errors import OutageError
from spacebox.model.operations import Operation
from spacebox.model.volumes import VolumeRelease
from spacebox.store.database import Transaction
from spacebox.store.queries import audit, operations, sandboxes, volumes


def begin_release(tx: Transaction, sandbox_id: str) -> VolumeRelease | None:
    """Each attempt gets its own versions, so one that was taken over can't spoil the next."""
    sandbox, held = sandboxes.get(tx, sandbox_id), volumes.held_by(tx, sandbox_id)
    if sandbox is None or not held:
        return None
    versions = {}
    for volume_id in filter(held.get, held):
        volume = owned_volume(tx, sandbox.organization_id, volume_id)
        versions[volume_id] = volume.issued_version + 1
        volumes.change(tx, volume_id, issued_version=versions[volume_id])
    mounts = tuple(each for each in sandbox.config.volumes if each.volume_id in held)
    return VolumeRelease(mounts, versions)


def finish_release(
    tx: Transaction, operation: Operation, release: VolumeRelease, written: dict[str, int]
) -> None:
    """Record what the node has stored, unless that node or this server has been given up."""
    now, sandbox = operations.get(tx, operation.id), sandboxes.get(tx, operation.sandbox_id)
    is_ours = now and (now.runner, now.attempt) == (operation.runner, operation.attempt)
    if not (now and is_ours and sandbox) or now.done:
        raise OutageError("the operation was taken over")
    for volume_id, used_bytes in written.items():
        volume = owned_volume(tx, sandbox.organization_id, volume_id)
        volumes.change(
            tx,
            volume_id,
            state="ready",
            version=release.versions[volume_id],
            used_bytes=used_bytes,
            released_at=time.time(),
            node_id=sandbox.placement.node_id,
            writer_id=sandbox.id,
            writer_since=volume.writer_since if volume.writer_id == sandbox.id else volume.version,
        )
        writer = None if sandbox.config.internal else sandbox.id
        audit.record(tx, volume.organization_id, "volume.release", volume.name, sandbox_id=writer)
    released = {each.volume_id for each in release.mounts}
    holds.let_go(tx, sandbox, [e for e in sandbox.config.volumes if e.volume_id in released])
