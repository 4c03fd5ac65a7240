"""Replays a volume's journal. A guest does that, since the host never parses what a VM wrote."""

import asyncio
from dataclasses import dataclass, replace

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.sandbox.spec import MIN_DISK_MIB, Shape, VolumeMount
from spacebox.model.templates.built_in import SEED
from spacebox.node import work_directories
from spacebox.node.host_assets import HostAssets
from spacebox.node.sandbox import mounting
from spacebox.node.sandbox.scratch import ScratchGuests
from spacebox.node.storage.drives import Mounts
from spacebox.node.volumes.folder import VolumeFolder

_SHAPE = Shape(vcpu=1, memory_mib=256, disk_mib=MIN_DISK_MIB)


@dataclass(frozen=True)
class JournalReplayer:
    paths: Paths
    host: HostAssets
    settings: Settings

    async def replay(self, folder: VolumeFolder, mount: VolumeMount) -> None:
        host, mounts = self.host, Mounts(volumes=(replace(mount, path="/volume", mode="rw"),))
        [drive] = mounts.drives
        await host.built_ins.ensure_image(SEED)
        await asyncio.to_thread(folder.unshare)
        async with (
            work_directories.temporary(self.paths, "the recovery of a volume") as directory,
            ScratchGuests(directory, self.settings).guest(
                host.runtime,
                host.assets.system,
                host.assets.image(SEED),
                _SHAPE,
                self.settings.boot_timeout_seconds,
                extra_drives=mounts.drives,
                sources={drive: folder.data},
            ) as (instance, agent),
        ):
            await mounting.mount_all(agent, mounts, "user", is_first_boot=True)
            await agent.shut_down()
            await asyncio.to_thread(folder.keep, instance.directory / drive)
