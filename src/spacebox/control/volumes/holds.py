"""Who may use a volume: one writer, or any number of readers. All runs in the caller's transaction.

A sandbox holds its volumes for as long as it has memory. A writer's file is the volume's only
current copy, until a release stores it as the next version.
"""

import time
from dataclasses import replace

from spacebox.control.ownership import owned_volume
from spacebox.model.errors import ConflictError
from spacebox.model.ids import new_uuid
from spacebox.model.records import Sandbox, Snapshot
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, Action
from spacebox.model.sandbox.spec import VolumeMount, VolumeMounts, merged
from spacebox.model.volumes import Holder, MountRequest, Volume, VolumeRelease
from spacebox.store.database import Transaction
from spacebox.store.queries import audit, operations, sandboxes, volumes

IN_USE = "volume_in_use"
_RELEASING = (Action.DELETE, Action.STOP, Action.KILL)
_HOLDERS_NAMED = 3
_ADVICE = "a volume has one writer or any number of readers, so stop or delete what holds it"


class ReleasePendingError(ConflictError):
    """The sandbox in `details` is in the way, and is about to let go."""


def resolve(tx: Transaction, organization_id: str, request: MountRequest) -> VolumeMount:
    if request.volume is None:
        own = new_uuid()
        return VolumeMount(
            path=request.path,
            mode=request.mode,
            volume_id=own,
            name=own,
            size_mib=request.size_mib,
            version=0,
            private=True,
        )
    volume = owned_volume(tx, organization_id, request.volume)
    if volume.state == "creating" and not request.copy_of:
        raise ConflictError(f"the volume {volume.name} is still being cloned; try again")
    return VolumeMount(
        path=request.path,
        mode=request.mode,
        volume_id=volume.id,
        name=volume.name,
        size_mib=volume.size_mib,
        copy_of=request.copy_of,
    )


def as_copies(mounts: VolumeMounts) -> VolumeMounts:
    """Return the mounts of a sandbox that starts from a snapshot which has these."""
    return tuple(replace(each, private=True) for each in mounts)


def acquire(tx: Transaction, sandbox: Sandbox) -> Sandbox:
    """Take the volumes that it needs to run, and return it with their versions."""
    if taken := _take(tx, sandbox, may_write=True):
        return set_mounts(tx, sandbox, taken)
    return sandbox


def borrow(tx: Transaction, sandbox: Sandbox) -> VolumeMounts:
    """Hold the volumes that it has released, to read them into a snapshot. Then `give_back`."""
    give_back(tx, sandbox)  # This may be a repeat.
    released = tuple(each for each in sandbox.config.volumes if each.version is None)
    return _take(
        tx, replace(sandbox, config=replace(sandbox.config, volumes=released)), may_write=False
    )


def give_back(tx: Transaction, sandbox: Sandbox) -> None:
    released = [each.volume_id for each in sandbox.config.volumes if each.version is None]
    volumes.drop_holds(tx, sandbox.id, released)


def check_free(tx: Transaction, volume: Volume, *, to_write: bool) -> None:
    if not (blocking := volumes.holders(tx, volume.id, only_writer=not to_write)):
        return
    staying = next((each for each in blocking if not is_leaving(tx, each)), None)
    first = staying or blocking[0]
    others = [first, *(each for each in blocking if each != first)]
    names = ", ".join(map(_describe, others[:_HOLDERS_NAMED]))
    if (more := len(others) - _HOLDERS_NAMED) > 0:
        names += f" and {more} more"
    advice = _ADVICE if staying else "it is being released, so try again"
    error = ConflictError if staying else ReleasePendingError
    raise error(
        f"the volume {volume.name} is held by {names}; {advice}",
        reason=IN_USE,
        sandbox_id=first.sandbox_id,
    )


def is_leaving(tx: Transaction, holder: Holder) -> bool:
    queued = [each.action for each in operations.unfinished(tx, holder.sandbox_id)]
    is_halted = holder.state in WITHOUT_MEMORY and Action.START not in queued
    return holder.internal or is_halted or any(action in _RELEASING for action in queued)


def check_not_written_since(tx: Transaction, snapshot: Snapshot) -> None:
    """A rollback must not undo another writer's work, or show a reader what is no longer there."""
    for mount in snapshot.volumes:
        if mount.private or mount.mode == "cow" or mount.version is None:
            continue
        volume = owned_volume(tx, snapshot.organization_id, mount.volume_id)
        is_own = volume.writer_id == snapshot.sandbox_id and volume.writer_since <= mount.version
        if volume.version != mount.version and not is_own:
            raise ConflictError(
                f"the volume {volume.name} has been written by another sandbox or an upload since "
                f"the snapshot. `spacebox create --snapshot {snapshot.id}` makes a sandbox with "
                "its own copy of the volume as it was",
                reason="volume_written",
            )


def begin_release(tx: Transaction, sandbox_id: str) -> VolumeRelease | None:
    """Each attempt gets its own versions, so one that was taken over can't spoil the next."""
    sandbox, held = sandboxes.get(tx, sandbox_id), volumes.held_by(tx, sandbox_id)
    if sandbox is None or not held:
        return None
    versions = {}
    for volume_id in filter(held.get, held):
        versions[volume_id] = (
            owned_volume(tx, sandbox.organization_id, volume_id).issued_version + 1
        )
        volumes.change(tx, volume_id, issued_version=versions[volume_id])
    mounts = tuple(each for each in sandbox.config.volumes if each.volume_id in held)
    return VolumeRelease(mounts, versions)


def finish_release(
    tx: Transaction, sandbox_id: str, release: VolumeRelease, written: dict[str, int]
) -> None:
    """Record what the node has stored. If the holds were lost with a node, nothing changes."""
    sandbox, held = sandboxes.get(tx, sandbox_id), volumes.held_by(tx, sandbox_id)
    if sandbox is None:
        return
    for volume_id in written.keys() & held.keys():
        volume = owned_volume(tx, sandbox.organization_id, volume_id)
        volumes.change(
            tx,
            volume_id,
            state="ready",
            version=release.versions[volume_id],
            used_bytes=written[volume_id],
            released_at=time.time(),
            node_id=sandbox.placement.node_id,
            writer_id=sandbox_id,
            writer_since=volume.writer_since if volume.writer_id == sandbox_id else volume.version,
        )
        audit.record(
            tx, volume.organization_id, "volume.release", volume.name, sandbox_id=sandbox_id
        )
    _let_go(tx, sandbox, [each for each in sandbox.config.volumes if each.volume_id in held])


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
        volumes.change(tx, volume.id, writes_lost_since=since)
        what = volume.organization_id, "volume.lose_writes", volume.name
        audit.record(tx, *what, sandbox_id=sandbox.id, since=since)


def settle(tx: Transaction, sandbox: Sandbox, saved: VolumeMounts, *, has_memory: bool) -> None:
    """Fit a sandbox's holds to an earlier copy of it, which has the `saved` volumes.

    A volume that the copy took under another hold may have been written since, so it is let go.
    """
    stale = [e for e in sandbox.config.volumes if not (e.private or _is_among(e, saved))]
    if stale and has_memory:  # That memory has them mounted, so it keeps them as its own.
        volumes.drop_holds(tx, sandbox.id, [each.volume_id for each in stale])
        set_mounts(tx, sandbox, as_copies(tuple(stale)))
    elif stale:
        _let_go(tx, sandbox, stale)


def set_mounts(tx: Transaction, sandbox: Sandbox, changed: VolumeMounts) -> Sandbox:
    config = replace(sandbox.config, volumes=merged(sandbox.config.volumes, changed))
    sandboxes.set_config(tx, sandbox.id, config)
    return replace(sandbox, config=config)


def _take(tx: Transaction, sandbox: Sandbox, *, may_write: bool) -> VolumeMounts:
    """Check them all before any is taken: a refused operation's transaction is committed."""
    named = [each for each in sandbox.config.volumes if not each.private]
    held, taken = volumes.held_by(tx, sandbox.id) if named else {}, []
    for mount in (each for each in named if each.volume_id not in held):
        volume = volumes.get(tx, mount.volume_id)
        is_current = volume and volume.exists and mount.version in (None, volume.version)
        if mount.mode == "cow" and not is_current:
            continue  # Its layer was made on an earlier version, which it has kept.
        volume = owned_volume(tx, sandbox.organization_id, mount.volume_id)
        check_free(tx, volume, to_write=may_write and mount.writes)
        taken.append(replace(mount, version=volume.version, size_mib=volume.size_mib))
    for mount in taken:
        volumes.add_hold(tx, sandbox.id, mount, writes=may_write and mount.writes)
    return tuple(taken)


def _is_among(mount: VolumeMount, saved: VolumeMounts) -> bool:
    same = ((each.volume_id, each.version) == (mount.volume_id, mount.version) for each in saved)
    return mount.version is not None and any(same)


def _let_go(tx: Transaction, sandbox: Sandbox, mounts: list[VolumeMount]) -> None:
    volumes.drop_holds(tx, sandbox.id, [each.volume_id for each in mounts])
    set_mounts(tx, sandbox, tuple(replace(e, version=None) for e in mounts if e.mode != "cow"))


def _describe(holder: Holder) -> str:
    if holder.internal:
        return "a transfer of its files"
    name = f"{holder.name}, " if holder.name else ""
    return f"{holder.sandbox_id} ({name}{holder.state}, {holder.mode})"
