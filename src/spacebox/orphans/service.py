"""The orphans of a home and, in a cluster, of its storage."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.model.errors import ConflictError, HostError, NotFoundError
from spacebox.node.sandbox import recovery
from spacebox.orphans import find, new_database
from spacebox.orphans.find import Orphan
from spacebox.orphans.recover import Recovery
from spacebox.store import inventory
from spacebox.store.connect import open_database
from spacebox.store.database import Database

if TYPE_CHECKING:
    from spacebox.orphans.bundles import Bundles


@dataclass(frozen=True)
class Orphans:
    paths: Paths
    settings: Settings
    # A node has none, unless its operator gives this command one.
    database: Database | None

    @classmethod
    @contextmanager
    def open(cls, paths: Paths, settings: Settings) -> Iterator[Self]:
        if new_database.file_is_missing(paths, settings) or (
            paths.node_id.exists() and not settings.database_url
        ):
            yield cls(paths, settings, None)
        else:
            with open_database(settings.database_url or paths.database) as database:
                yield cls(paths, settings, database)

    async def all(self) -> list[Orphan]:
        found = await find.in_home(self.paths, self.database)
        if self.settings.storage_url and self.database:
            found += await self._bundles.orphans(self.database)
        return found

    async def missing_folders(self) -> list[Path]:
        """The reverse of an orphan: the database knows it, and its files are gone."""
        if self.database is None or self.settings.storage_url or self.paths.node_id.exists():
            return []
        known = await self.database.read(inventory.folders)
        gone = {name for name in known if not (self.paths.home / name).exists()}
        # Read again, since some may have been deleted meanwhile.
        gone &= await self.database.read(inventory.folders)
        return [self.paths.home / name for name in sorted(gone)]

    async def recover(self, orphan_id: str, organization: str, name: str | None) -> str:
        [orphan] = await self._find([orphan_id])
        if self.database is None:
            new_database.check_file(self.paths, self.settings)
            raise HostError("it needs the database: set SPACEBOX_DATABASE_URL, or start a server")
        recovery = Recovery(self.paths, self.settings, self.database, organization, name)
        if orphan.path:
            return await recovery.recover(orphan, orphan.path)
        async with self._bundles.description(orphan) as folder:
            return await recovery.recover(orphan, folder)

    async def remove(self, orphan_ids: Collection[str]) -> None:
        for orphan in await self._find(orphan_ids):
            if orphan.listed:
                raise ConflictError(f"the API still shows it, so use `{orphan.remove_command}`")
            if orphan.path is None:
                await self._bundles.remove(orphan)
            elif orphan.kind == "sandbox":
                await recovery.erase(orphan.path)
            elif orphan.kind in ("snapshot", "volume"):
                await asyncio.to_thread(files.remove_tree, orphan.path)
            else:
                await asyncio.to_thread(ArtifactCache(self.paths.templates).remove, [orphan.path])

    async def _find(self, orphan_ids: Collection[str]) -> list[Orphan]:
        found = {each.id: each for each in await self.all()}
        if others := [each for each in orphan_ids if each not in found]:
            raise NotFoundError(f"{others[0]} is not an orphan; `spacebox orphans ls` lists them")
        return [found[each] for each in dict.fromkeys(orphan_ids)]

    @property
    def _bundles(self) -> "Bundles":
        from spacebox.orphans.bundles import Bundles  # It needs the extra [cluster].

        return Bundles(str(self.settings.storage_url))
