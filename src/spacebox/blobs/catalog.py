"""Which bundles there are, and the removal of what none needs. It moves no files."""

import re
import time

from spacebox.blobs import layout, manifest, tasks
from spacebox.blobs.storage import Storage

_AT_ONCE = 8
_PIECE = re.compile(rf"(.+/_?({layout.COPY}))/[^/]+")
_NAMED = re.compile(rf'"({layout.COPY})"'.encode())


class Catalog:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def exists(self, name: str) -> bool:
        return await self._storage.get(layout.manifest(name), manifest.MAX_BYTES) is not None

    async def names(self, prefix: str) -> dict[str, float]:
        """Whole names, each with when it was last published, by the storage's clock."""
        folder = layout.MANIFESTS
        if parent := prefix.rpartition("/")[0]:
            folder += f"/{layout.checked(parent)}"
        return {
            name: when
            for key, when in (await self._storage.listing(folder)).items()
            if (name := layout.name_of(key)) and name.startswith(prefix)
        }

    async def delete(self, name: str) -> None:
        await self._storage.delete([layout.manifest(name)])
        listed = await self._storage.listing(own := layout.own(name))
        if pieces := [key for key in listed if key.startswith(f"{own}/_")]:
            await self._storage.delete(pieces)
            # A publish that ended meanwhile may have lost its pieces.
            await self._storage.delete([layout.manifest(name)])

    async def collect(self) -> None:
        """Any number of servers may do this at once, while others publish."""
        cutoff = time.time() - layout.COLLECT_SECONDS
        scratch = await self._storage.listing(layout.SCRATCH)
        await self._storage.delete([key for key, when in scratch.items() if when < cutoff])
        idle = await self._idle_copies(cutoff)

        async def spare(key: str) -> None:
            # Searched and not parsed, so that a newer or a damaged one also keeps what it names.
            for copy in _NAMED.findall(await self._storage.get(key, manifest.MAX_BYTES) or b""):
                idle.pop(copy.decode(), None)

        async def remove(place: str) -> None:
            await self._storage.delete(list(await self._storage.listing(place)))

        if idle:
            async for page in self._storage.pages(layout.MANIFESTS):
                await tasks.for_each(page, _AT_ONCE, spare)
            await tasks.for_each(idle.values(), _AT_ONCE, remove)

    async def _idle_copies(self, cutoff: float) -> dict[str, str]:
        """The place of each in which nothing was written since, by its id."""
        old, recent = {}, set()
        for folder in (layout.SHARED, layout.BUNDLES):
            async for page in self._storage.pages(folder):
                for key, when in page.items():
                    if piece := _PIECE.fullmatch(key):
                        if when < cutoff:
                            old[piece[2]] = piece[1]
                        else:
                            recent.add(piece[2])
        return {copy: place for copy, place in old.items() if copy not in recent}
