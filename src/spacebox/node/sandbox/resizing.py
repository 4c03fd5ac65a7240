"""Brings a running sandbox to the sizes in its config. Each step is safe to repeat."""

import os
from dataclasses import replace

import structlog

from spacebox.model.errors import FailedPreconditionError, SpaceboxError
from spacebox.model.sandbox.spec import MIB, SandboxConfig, Shape, merged
from spacebox.node.sandbox.hosted import HostedSandbox
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import DISK
from spacebox.util.redaction import loggable

log = structlog.get_logger()


def check_can_grow(record: Record, disk_mib: int) -> None:
    if disk_mib > record.shape.disk_mib and not record.can_grow:
        raise FailedPreconditionError(
            "this disk was made by an earlier release, in a format that can't grow. Turn it into "
            "a template with `spacebox template commit`, and create a larger sandbox from that",
            field="resources.disk_mib",
            reason="disk_cannot_grow",
            disk_mib=str(record.shape.disk_mib),
        )


async def grow_drives(sandbox: HostedSandbox, config: SandboxConfig) -> None:
    sizes = {each.volume_id: each.size_mib for each in config.volumes}
    for drive, mount in sandbox.record.mounts.volume_drives.items():
        if mount.writes and (size_mib := sizes.get(mount.volume_id, 0)) > mount.size_mib:
            await _grow(sandbox, drive, size_mib)
            grown = merged(sandbox.record.volumes, [replace(mount, size_mib=size_mib)])
            await sandbox.update_record(volumes=grown)
    if (size_mib := config.shape.disk_mib) > (shape := sandbox.record.shape).disk_mib:
        check_can_grow(sandbox.record, size_mib)
        await _grow(sandbox, DISK, size_mib)
        await sandbox.update_record(shape=replace(shape, disk_mib=size_mib))


def limit_vcpus(sandbox: HostedSandbox, config: SandboxConfig) -> Shape:
    """Our drivers don't hot-plug vCPUs, but a guest can be given less of their time."""
    shape = sandbox.record.shape
    count = min((config.next_shape or config.shape).vcpu, shape.vcpu)
    return replace(shape, vcpu=count) if sandbox.instance.limit_vcpus(count) else shape


async def catch_up(sandbox: HostedSandbox, config: SandboxConfig) -> None:
    """Apply what was asked for while it slept. A failure must not keep it from running."""
    try:
        limit_vcpus(sandbox, config)
        await grow_drives(sandbox, config)
    except (SpaceboxError, OSError) as error:
        log.warning("a resize is put off", sandbox_id=sandbox.id, why=loggable(error))


async def _grow(sandbox: HostedSandbox, drive: str, size_mib: int) -> None:
    file, size = sandbox.directory / drive, size_mib * MIB
    if file.stat().st_size < size:
        os.truncate(file, size)
    await sandbox.grow(drive, size)
