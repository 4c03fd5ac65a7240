"""Who may use a volume: one writer, or any number of readers. All runs in the caller's transaction.

A sandbox holds its volumes for as long as it has memory. A writer's file is the volume's only
current copy, until a release stores it as the next version.
"""

from collections.abc import Sequence
from dataclasses import replace

from spacebox.control.ownership import owned_sandbox, owned_volume
from spacebox.model.errors import ConflictError
from spacebox.model.ids import new_uuid
from spacebox.model.records import Sandbox, Snapshot
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, Action
from spacebox.model.sandbox.spec import VolumeMount, VolumeMounts, merged
from spacebox.model.volumes import Holder, MountRequest, Volume
from spacebox.store.database import Transaction
from spacebox.store.queries import operations, sandboxes, volumes

IN_USE = "volume_in_use"
_RELEASING = (Action.DELETE, Action.STOP, Action.KILL)
_HOLDERS_NAMED = 3
_ADVICE = "a volume has one writer or any number of readers, so stop or delete what holds it"


class ReleasePendingError(ConflictError):
    """A sandbox is in the way, and is about to let go."""

    def __init__(self, message: str, holder: Holder) -> None:
        super().__init__(message, reason=IN_USE)
        self.holder_id = holder.sandbox_id
        if not holder.internal:  # No user may learn the id of one that no quota counts.
            self.details["sandbox_id"] = holder.sandbox_id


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


def as_current_copies(tx: Transaction, sandbox: Sandbox) -> VolumeMounts:
    """Return the mounts of its forks. What it has released may have changed and grown since."""
    current = (
        _at_current_version(each, owned_volume(tx, sandbox.organization_id, each.volume_id))
        for each in sandbox.config.volumes
        if each.version is None and not each.private
    )
    return as_copies(merged(sandbox.config.volumes, tuple(current)))


def acquire(tx: Transaction, sandbox: Sandbox) -> Sandbox:
    """Take the volumes that it needs to run, and return it with their versions."""
    taken = _available(tx, sandbox, may_write=True)
    for mount in taken:
        volumes.add_hold(tx, sandbox.id, mount, writes=mount.writes)
    return set_mounts(tx, sandbox, taken) if taken else sandbox


def reacquire(tx: Transaction, sandbox: Sandbox) -> Sandbox:
    """For a sandbox that has stopped, and may still hold what a failed snapshot borrowed."""
    give_back(tx, sandbox)
    return acquire(tx, sandbox)


def check_could_acquire(tx: Transaction, organization_id: str, sandbox_id: str) -> None:
    if (sandbox := owned_sandbox(tx, organization_id, sandbox_id)).state in WITHOUT_MEMORY:
        _available(tx, sandbox, may_write=True)


def borrow(tx: Transaction, sandbox: Sandbox) -> VolumeMounts:
    """Hold the volumes that it has released, to read them into a snapshot. Then `give_back`."""
    give_back(tx, sandbox)  # This may be a repeat.
    released = tuple(each for each in sandbox.config.volumes if each.version is None)
    sandbox = replace(sandbox, config=replace(sandbox.config, volumes=released))
    for mount in (taken := _available(tx, sandbox, may_write=False)):
        volumes.add_hold(tx, sandbox.id, mount, writes=False)
    return taken


def give_back(tx: Transaction, sandbox: Sandbox) -> None:
    if released := [each.volume_id for each in sandbox.config.volumes if each.version is None]:
        volumes.drop_holds(tx, sandbox.id, released)


def let_go(tx: Transaction, sandbox: Sandbox, mounts: Sequence[VolumeMount]) -> None:
    """A private layer fits only the version that it was made on, so its mount keeps that."""
    volumes.drop_holds(tx, sandbox.id, [each.volume_id for each in mounts])
    set_mounts(tx, sandbox, tuple(replace(e, version=None) for e in mounts if e.mode != "cow"))


def check_free(tx: Transaction, volume: Volume, *, to_write: bool) -> None:
    if not (blocking := volumes.holders(tx, volume.id, only_writer=not to_write)):
        return
    staying = next((each for each in blocking if not is_leaving(tx, each)), None)
    first = staying or blocking[0]
    others = [first, *(each for each in blocking if each != first)]
    names = ", ".join(map(_describe, others[:_HOLDERS_NAMED]))
    if (more := len(others) - _HOLDERS_NAMED) > 0:
        names += f" and {more} more"
    message = f"the volume {volume.name} is held by {names}"
    if staying:
        raise ConflictError(f"{message}; {_ADVICE}", reason=IN_USE, sandbox_id=staying.sandbox_id)
    when = "that has ended" if first.internal else "it has been released"
    raise ReleasePendingError(f"{message}; try again once {when}", first)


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
                f"the volume {volume.name} has been mounted writable by another sandbox or an "
                f"upload since the snapshot. `spacebox create --snapshot {snapshot.id}` makes a "
                "sandbox with its own copy of the volume as it was",
                reason="volume_written",
            )


def set_mounts(tx: Transaction, sandbox: Sandbox, changed: VolumeMounts) -> Sandbox:
    config = replace(sandbox.config, volumes=merged(sandbox.config.volumes, changed))
    sandboxes.set_config(tx, sandbox.id, config)
    return replace(sandbox, config=config)


def _available(tx: Transaction, sandbox: Sandbox, *, may_write: bool) -> VolumeMounts:
    """Return the mounts that it has yet to take, or raise if one is held.

    All are checked before any is taken, since a refused operation's transaction is committed.
    """
    named = [each for each in sandbox.config.volumes if not each.private]
    held, taken = volumes.held_by(tx, sandbox.id) if named else {}, []
    for mount in (each for each in named if each.volume_id not in held):
        volume = volumes.get(tx, mount.volume_id)
        is_current = volume and volume.exists and mount.version in (None, volume.version)
        if mount.mode == "cow" and not is_current:
            continue  # Its layer was made on an earlier version, which it has kept.
        volume = owned_volume(tx, sandbox.organization_id, mount.volume_id)
        check_free(tx, volume, to_write=may_write and mount.writes)
        taken.append(_at_current_version(mount, volume))
    return tuple(taken)


def _at_current_version(mount: VolumeMount, volume: Volume) -> VolumeMount:
    return replace(mount, version=volume.version, size_mib=volume.size_mib)


def _describe(holder: Holder) -> str:
    if holder.internal:
        return "a transfer of its files"
    name = f"{holder.name}, " if holder.name else ""
    return f"{holder.sandbox_id} ({name}{holder.state}, {holder.mode})"
