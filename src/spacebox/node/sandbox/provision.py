"""Fills a new instance's directory, and starts it from a base snapshot."""

from pathlib import Path

from spacebox.host import files
from spacebox.host.checksums import folders, verify
from spacebox.host.checksums.verify import Checksums
from spacebox.host.threads import in_launch_thread
from spacebox.node.host_assets import HostAssets
from spacebox.node.integrity import links
from spacebox.node.storage import drives
from spacebox.node.storage.drives import ExtraDrives, Sources
from spacebox.runtime.base import Instance, InstanceError, InstanceSpec


def extra_drives(spec: InstanceSpec) -> ExtraDrives:
    return tuple(drive.name for drive in spec.extra_drives)


def lay_out(
    host: HostAssets, spec: InstanceSpec, template: str, sources: Sources, base: Path | None
) -> None:
    """Give it its own hard links, so that it outlives the images and the base that it came from."""
    files.remove_tree(spec.directory)
    spec.directory.mkdir(mode=0o700)
    files.link_or_copy(host.assets.image(template), spec.image.file)
    drives.lay_out(spec, sources)
    host.runtime.prepare(spec, host.assets.system, base)


async def start_from_base(
    host: HostAssets, spec: InstanceSpec, template: str, sources: Sources, checksums: Checksums
) -> tuple[Instance, Checksums]:
    """Return the instance, and `checksums` with those of the base's shared files added."""
    runtime = host.runtime
    base = await host.bases.get(template, spec.shape, extra_drives(spec))
    try:
        await in_launch_thread(lay_out, host, spec, template, sources, base)
        of_base = links.only(await folders.verified(base), runtime.layout.base)
    except (FileNotFoundError, folders.DamagedError) as error:
        raise InstanceError("the base snapshot was evicted or damaged") from error
    await check_links(spec.directory, checksums | of_base)
    shared = links.only(of_base, runtime.layout.shared)
    return await runtime.start_from_base(spec), checksums | shared


async def check_links(directory: Path, expected: Checksums) -> None:
    """Their sources may have been damaged or replaced since those were verified."""
    if found := await verify.find_faults(directory, expected):
        raise InstanceError(verify.describe(found))
