"""Gives a stopped sandbox its volumes for a boot, and takes them back once it has stopped."""

import asyncio
from dataclasses import replace

from spacebox.host import files
from spacebox.model.sandbox.spec import VolumeMount, VolumeMounts, merged
from spacebox.model.volumes import VolumeRelease
from spacebox.node.sandbox.hosted import HostedSandbox
from spacebox.node.storage import drives
from spacebox.node.volumes.store import VolumeStore, WrittenFile


def by_drive(sandbox: HostedSandbox, mounts: VolumeMounts) -> dict[str, VolumeMount]:
    """Find the drives of some of the sandbox's volumes."""
    names = {each.volume_id: name for name, each in sandbox.record.mounts.volume_drives.items()}
    return {names[mount.volume_id]: mount for mount in mounts}


def lacking(sandbox: HostedSandbox, volumes: VolumeMounts) -> dict[str, VolumeMount]:
    """Return, by drive, the volumes of which it has not the version that control has given it."""
    has = {each.volume_id: each.version for each in sandbox.record.volumes}
    named = (each for each in volumes if not each.private)
    return by_drive(sandbox, tuple(e for e in named if e.version != has[e.volume_id]))


async def attach(store: VolumeStore, sandbox: HostedSandbox, volumes: VolumeMounts) -> None:
    if not (wanted := lacking(sandbox, volumes)):
        return
    await _detach(sandbox, wanted)
    async with store.prepared(wanted, writer=sandbox.id) as prepared:
        for drive, source in prepared.sources.items():
            files.unlink(sandbox.directory / drive)
            await asyncio.to_thread(files.link_or_copy, source, sandbox.directory / drive)
    attached = merged(sandbox.record.volumes, prepared.mounts)
    await sandbox.update_record(volumes=attached, flushed=False)


async def release(
    store: VolumeStore, sandbox_id: str, sandbox: HostedSandbox | None, request: VolumeRelease
) -> dict[str, int]:
    """`sandbox` has stopped, or is None if this host has no record of it."""
    written = {}
    for mount in request.mounts:
        if version := request.versions.get(mount.volume_id):
            file = _written_file(sandbox, mount) if sandbox else None
            if (used := await store.take_back(sandbox_id, mount, version, file)) is not None:
                written[mount.volume_id] = used
    if sandbox:
        # A private layer fits only the version that it was made on, so it keeps that.
        await _detach(
            sandbox, by_drive(sandbox, tuple(e for e in request.mounts if e.mode != "cow"))
        )
    return written


def _written_file(sandbox: HostedSandbox, mount: VolumeMount) -> WrittenFile | None:
    record = sandbox.record
    [drive] = by_drive(sandbox, (mount,))
    own, path = record.mounts.volume_drives[drive], sandbox.directory / drive
    is_attached = own.version == mount.version and path.exists()
    return WrittenFile(path, own.size_mib, record.flushed) if is_attached else None


async def _detach(sandbox: HostedSandbox, mounts: dict[str, VolumeMount]) -> None:
    """The record changes first. A link that a crash leaves only costs the next writer a copy."""
    volumes = sandbox.record.mounts.volume_drives.items()
    detached = tuple(replace(e, version=None) if name in mounts else e for name, e in volumes)
    if detached != sandbox.record.volumes:
        await sandbox.update_record(volumes=detached)
    for drive, mount in mounts.items():
        files.unlink(sandbox.directory / drive)
        if not mount.writes:
            drives.make_blank(sandbox.directory / drive)
