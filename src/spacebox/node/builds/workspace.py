"""One build's directory and dependencies, and the root filesystems of its stages."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.images.cache import Cache, Note, key_of
from spacebox.images.oci.convert import Converter
from spacebox.model.errors import NotFoundError
from spacebox.model.templates.builds import BuildSpec
from spacebox.node.host_assets import HostAssets
from spacebox.node.network.manager import Network
from spacebox.node.network.trust import Roots


@dataclass(frozen=True)
class Root:
    """A filesystem: an image, or nothing, under some layers. Equal keys mean equal content."""

    key: str
    base: Path | None
    layers: tuple[Path, ...] = ()

    def under(self, layer: Path) -> Self:
        return replace(self, key=key_of(self.key, layer.name), layers=(*self.layers, layer))


@dataclass(frozen=True, kw_only=True)
class Workspace:
    spec: BuildSpec
    directory: Path
    host: HostAssets
    settings: Settings
    network: Network
    roots: Roots
    cache: Cache
    converter: Converter
    log: Callable[[str], None]
    # The keys of the cache mounts that this build has saved. `force` does not drop those.
    saved_mounts: set[str] = field(default_factory=set)

    def say(self, line: str) -> None:
        self.log(f"{line}\n")

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    async def recall(self, key: str) -> Note | None:
        if self.spec.force and key not in self.saved_mounts:
            return None
        return await self.cache.recall(key, self.directory)

    def file(self, note: Note) -> Path:
        return self.directory / str(note["digest"])

    async def blob(self, digest: str) -> Path:
        if path := await self.cache.borrow(digest, self.directory):
            return path
        raise NotFoundError(f"the blob {digest} is no longer here; upload it again")

    async def keep(self, key: str, file: Path, **facts: object) -> Note:
        return self.cache.remember(key, await asyncio.to_thread(self.cache.add, file), **facts)

    async def image(self, root: Root) -> Path:
        """Return `root` as one image file, named by its digest."""
        key = key_of("image", root.key)
        if (note := await self.cache.recall(key, self.directory)) is None:
            target = self.directory / key
            if root.base and not root.layers:
                files.link_or_copy(root.base, target)
            else:
                await self.converter.flatten(root.base, root.layers, self.scratch(), target)
            note = await self.keep(key, target)
        return self.file(note)
