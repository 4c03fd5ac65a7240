"""Orphans in a cluster's storage."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from spacebox.blobs.catalog import Catalog
from spacebox.blobs.storage import Storage
from spacebox.blobs.transfers import Transfers
from spacebox.control.cluster.storage import StorageCollector
from spacebox.model.cluster import SNAPSHOTS, TEMPLATES
from spacebox.node.storage.snapshot_format import MANIFEST
from spacebox.orphans.find import UNKNOWN, Orphan
from spacebox.store.database import Database

# The files that describe a snapshot and a release.
_DESCRIPTIONS = (MANIFEST, "manifest.json")


class Bundles:
    def __init__(self, url: str) -> None:
        self._storage = Storage.open(url, os.environ)
        self._catalog = Catalog(self._storage)

    async def orphans(self, database: Database) -> list[Orphan]:
        found = await StorageCollector(database, self._catalog).orphans()
        return [
            Orphan(name.partition("/")[2], UNKNOWN, await self._catalog.size(name), when, None)
            for name, when in sorted(found.items())
        ]

    async def remove(self, orphan: Orphan) -> None:
        await self._catalog.delete(_name(orphan))

    @asynccontextmanager
    async def description(self, orphan: Orphan) -> AsyncIterator[Path]:
        """A folder with the bundle's small files."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, transfers = Path(scratch, "bundle"), Transfers(self._storage, Path(scratch))
            await transfers.fetch(_name(orphan), folder, only=_DESCRIPTIONS)
            yield folder


def _name(orphan: Orphan) -> str:
    return (SNAPSHOTS if orphan.kind == "snapshot" else TEMPLATES) + orphan.id
