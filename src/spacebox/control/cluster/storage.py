"""Compares a cluster's storage with its database."""

from dataclasses import dataclass

import structlog

from spacebox.blobs.catalog import Catalog
from spacebox.model.cluster import SNAPSHOTS, TEMPLATES, VOLUMES
from spacebox.store import inventory
from spacebox.store.database import Database

log = structlog.get_logger()


@dataclass(frozen=True)
class StorageCollector:
    database: Database
    catalog: Catalog

    async def orphans(self) -> dict[str, float]:
        """The bundles that the database does not know, each with when it was stored."""
        stored = await self.bundles()
        known = await self.database.read(inventory.known)
        unknown = [name for name in stored if name.split("/")[1] not in known]
        # A row comes before its bundle and goes after it, so one that is being deleted is gone.
        return {name: stored[name] for name in unknown if await self.catalog.exists(name)}

    async def bundles(self) -> dict[str, float]:
        found = [await self.catalog.names(kind) for kind in (SNAPSHOTS, TEMPLATES, VOLUMES)]
        return {name: when for names in found for name, when in names.items()}

    async def collect(self) -> None:
        await self.catalog.collect(await self.database.read(inventory.finished_bundles))
        if found := await self.orphans():
            log.warning(
                "kept bundles that the database does not know; see `spacebox orphans ls`",
                count=len(found),
                bundles=sorted(found)[:20],
            )
