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
from spacebox.node.storage.snapshot_format import MANIFEST
from spacebox.node.volumes.folder import RECORD
from spacebox.orphans.find import UNKNOWN, Orphan
from spacebox.store.database import Database

# The files that describe a snapshot, a release and a volume.
_DESCRIPTIONS = (MANIFEST, "manifest.json", RECORD)


class Bundles:
    def __init__(self, url: str) -> None:
        self._storage = Storage.open(url, os.environ)
        self._catalog = Catalog(self._storage)

    async def orphans(self, database: Database) -> list[Orphan]:
        found = await StorageCollector(database, self._catalog).orphans()
        # A volume's newest version comes last, and stands for the volume.
        by_id = {
            name.split("/")[1]: name for name in sorted(found, key=lambda each: (len(each), each))
        }
        return [
            Orphan(
                orphan_id, UNKNOWN, await self._catalog.size(name), found[name], None, bundle=name
            )
            for orphan_id, name in sorted(by_id.items())
        ]

    async def remove(self, orphan: Orphan) -> None:
        await self._catalog.delete(orphan.bundle)

    @asynccontextmanager
    async def description(self, orphan: Orphan) -> AsyncIterator[Path]:
        """A folder with the bundle's small files."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, transfers = Path(scratch, "bundle"), Transfers(self._storage, Path(scratch))
            await transfers.fetch(orphan.bundle, folder, only=_DESCRIPTIONS)
            yield folder
