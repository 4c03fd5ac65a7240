"""Verifies all that a VM is about to start from, and repairs what it can."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from spacebox.host.checksums import folders, verify
from spacebox.host.checksums.verify import Checksums, Faults
from spacebox.images.templates import IMAGE
from spacebox.model.errors import (
    BuildError,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
)
from spacebox.model.sandbox.spec import Mount
from spacebox.node.host_assets import HostAssets
from spacebox.node.integrity import links
from spacebox.node.integrity.links import BOOT_ANYWAY, CONTENT_FILES
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import Mounts

log = structlog.get_logger()


@dataclass(frozen=True)
class Verifier:
    host: HostAssets

    async def for_create(self, template: str, datasets: tuple[Mount, ...] = ()) -> Checksums:
        """Verify the files that a new sandbox will link to, and return their checksums by name."""
        checksums = await self.host.built_ins.ensure_image(template)
        for drive, mount in Mounts(datasets).dataset_drives.items():
            folder = self.folder_of(mount)
            try:
                checksums[drive] = (await folders.verified(folder))[IMAGE]
            except folders.DamagedError as error:
                log.error("a dataset is damaged", path=str(folder), why=str(error))
                raise FailedPreconditionError(
                    f"the dataset {mount.dataset} is damaged: {error}. Upload it again",
                    reason=links.IMAGE_DAMAGED,
                ) from None
        return checksums

    def folder_of(self, mount: Mount) -> Path:
        if (folder := self.host.assets.template(mount.key)) is None:
            raise NotFoundError(f"the dataset {mount.dataset} is gone", resource="dataset")
        return folder

    async def check_bootable(self, directory: Path, record: Record) -> None:
        """`directory` is a sandbox's or a snapshot's."""
        found = await self._repair(directory, record, CONTENT_FILES)
        if found and not (directory / BOOT_ANYWAY).exists():
            raise links.cannot_boot(found)

    async def for_boot(self, directory: Path, record: Record) -> Checksums:
        """Give the sandbox the host's current system files, and return its checksums."""
        await self.check_bootable(directory, record)
        names = self.host.runtime.layout.system
        checksums = links.only(record.checksums, (*names, *CONTENT_FILES))
        try:
            current = await self.host.built_ins.ensure_system()
        except BuildError:
            # It can do with its own, unless those are damaged too, or are another runtime's.
            own = links.only(checksums, names)
            if len(own) < len(names) or await verify.find_faults(directory, own):
                raise
            return checksums
        for name in names:
            await asyncio.to_thread(links.replace, self.host.assets.system / name, directory / name)
        if await verify.find_faults(directory, current):
            raise UnavailableError("the system image has just been updated; try again")
        return checksums | current

    async def check_wakeable(self, directory: Path, record: Record) -> None:
        """Verify all but its saved memory, which the manifest covers."""
        await self.check_bootable(directory, record)
        if await verify.find_faults(directory, links.only(record.checksums, record.layout.system)):
            with suppress(BuildError):  # A kernel of the same version comes out the same.
                await self.host.built_ins.ensure_system()
        if found := await self._repair(directory, record, record.image_files):
            raise links.cannot_wake(found)

    async def _repair(self, directory: Path, record: Record, names: tuple[str, ...]) -> Faults:
        expected = links.only(record.checksums, names)
        return await links.repair(directory, expected, links.copies_in(self._cached_folders()))

    def _cached_folders(self) -> Iterator[Path]:
        assets = self.host.assets
        yield from assets.folders
        yield from assets.releases.directory.glob("[!.]*") if assets.releases else ()
        yield from self.host.built_ins.recipes.cache.directory.glob("[!.]*")
