"""Fits a sandbox's holds to an earlier copy of it, after a lost node or a restored backup."""

import time

from spacebox.control.ownership import owned_volume
from spacebox.control.volumes import holds
from spacebox.model.records import Sandbox, Snapshot
from spacebox.model.sandbox.spec import VolumeMount, VolumeMounts
from spacebox.store.database import Transaction
from spacebox.store.queries import audit, volumes


def stale_mounts(sandbox: Sandbox, saved: VolumeMounts) -> VolumeMounts:
    """Return those that the copy took under another hold, and so may have been written since."""
    return tuple(e for e in sandbox.config.volumes if not (e.private or _is_among(e, saved)))


def settle(tx: Transaction, sandbox: Sandbox, saved: VolumeMounts, *, keeps_memory: bool) -> None:
    """Let go of the stale volumes. Memory that has them mounted keeps them as its own copies."""
    if not (stale := stale_mounts(sandbox, saved)):
        return
    if keeps_memory:
        volumes.drop_holds(tx, sandbox.id, [each.volume_id for each in stale])
        holds.set_mounts(tx, sandbox, holds.as_copies(stale))
    else:
        holds.let_go(tx, sandbox, stale)


def note_lost_writes(tx: Transaction, sandbox: Sandbox, snapshot: Snapshot | None) -> None:
    """For a sandbox whose node is lost, and that goes back to `snapshot`."""
    held = volumes.held_by(tx, sandbox.id)
    for mount in (each for each in sandbox.config.volumes if held.get(each.volume_id)):
        volume = owned_volume(tx, sandbox.organization_id, mount.volume_id)
        since = volume.released_at or volume.created_at
        if snapshot and _is_among(mount, snapshot.volumes):
            if sandbox.placement.fully_saved:
                continue
            since = snapshot.created_at
        volumes.change(tx, volume.id, writes_lost_since=since, writes_lost_until=time.time())
        what = volume.organization_id, "volume.lose_writes", volume.name
        audit.record(tx, *what, sandbox_id=sandbox.id, since=since)


def _is_among(mount: VolumeMount, saved: VolumeMounts) -> bool:
    same = ((each.volume_id, each.version) == (mount.volume_id, mount.version) for each in saved)
    return mount.version is not None and any(same)
