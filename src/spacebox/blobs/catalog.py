"""Which bundles there are, and the removal of what none needs. It moves no files."""

import re
import time
from collections.abc import Collection
from contextlib import suppress

import structlog

from spacebox.blobs import layout, manifest, tasks
from spacebox.blobs.storage import Storage
from spacebox.model.errors import FailedPreconditionError

log = structlog.get_logger()

_CONCURRENCY = 8
_PIECE = re.compile(rf"(.+/_?({layout.COPY}))/[^/]+")
_NAMED = re.compile(rf'"({layout.COPY})"'.encode())


class Catalog:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def exists(self, name: str) -> bool:
        return await self._storage.get(layout.manifest(name), manifest.MAX_BYTES) is not None

    async def size(self, name: str) -> int:
        """Return a bundle's size without its large holes, or 0 if it can't be read."""
        with suppress(FailedPreconditionError):
            if data := await self._storage.get(layout.manifest(name), manifest.MAX_BYTES):
                found = (
                    each.content for each in manifest.Manifest.decode(data, name).files.values()
                )
                return sum(min(each.size, len(each.pieces) * layout.PIECE_BYTES) for each in found)
        return 0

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

    async def collect(self, expected: Collection[str] = ()) -> None:
        """Remove the pieces that no bundle has. Any number of servers may, while others publish.

        A manifest that is damaged, or is `expected` and missing, may have named any piece of its
        own bundle and any shared one. So those all stay until it is restored or deleted.
        """
        cutoff = time.time() - layout.COLLECT_SECONDS
        scratch = await self._storage.listing(layout.SCRATCH)
        await self._storage.delete([key for key, when in scratch.items() if when < cutoff])
        idle, unreadable = await self._idle_copies(cutoff), set(expected)

        async def spare(key: str) -> None:
            data = await self._storage.get(key, manifest.MAX_BYTES)
            # Searched and not parsed, so that a newer one also keeps what it names.
            for copy in _NAMED.findall(data or b""):
                idle.pop(copy.decode(), None)
            if data is not None and (name := layout.name_of(key)):
                (unreadable.discard if manifest.is_intact(data) else unreadable.add)(name)

        async def remove(place: str) -> None:
            await self._storage.delete(list(await self._storage.listing(place)))

        if not idle:
            return
        async for page in self._storage.pages(layout.MANIFESTS):
            await tasks.for_each(page, _CONCURRENCY, spare)
        places = list(idle.values())
        if unreadable:
            log.warning(
                "manifests are missing or damaged, so all that they may have named is kept",
                bundles=sorted(unreadable)[:20],
            )
            kept = (f"{layout.SHARED}/", *(f"{layout.BUNDLES}/{each}/" for each in unreadable))
            places = [place for place in places if not place.startswith(kept)]
        await tasks.for_each(places, _CONCURRENCY, remove)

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
