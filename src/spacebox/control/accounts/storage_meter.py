"""Counts the storage that no row describes: uploads under way, builds and the build cache."""

import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress

import attrs

from spacebox.control.accounts import quotas
from spacebox.model.errors import SpaceboxError
from spacebox.model.ids import new_id
from spacebox.model.node import Builder
from spacebox.store.database import Database
from spacebox.store.queries import accounts, templates, usage
from spacebox.util.tasks import background_task, periodic

_BUILD_SECONDS = 0.5
_RENEW_SECONDS = usage.UPLOAD_SILENCE_SECONDS / 5
_EVERYONE_SECONDS = 600


@attrs.frozen(kw_only=True)
class StorageMeter:
    _database: Database
    _builder: Builder

    @asynccontextmanager
    async def upload(
        self, owner: str, data: AsyncIterable[bytes], freed_bytes: int = 0
    ) -> AsyncIterator[AsyncIterable[bytes]]:
        """Each byte is reserved before it is passed on, and stays so while the body runs."""
        name, reserved = new_id(usage.UPLOAD), 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal reserved
            size = 0
            async for piece in data:
                if (size := size + len(piece)) > reserved:
                    reserved = await self._database.write_unsynced(
                        quotas.reserve, owner, name, size, freed_bytes
                    )
                yield piece

        async def renew() -> None:
            self._database.write_soon(usage.set_measurement, owner, name, reserved, time.time())

        if await self.quota_mib(owner) is not None:
            await self.measure(owner)  # Some of its cache may have been evicted.
        try:
            async with background_task(periodic(_RENEW_SECONDS, renew)):
                yield counted()
        finally:
            with suppress(SpaceboxError):  # Then it lapses.
                await self._database.write_unsynced(usage.delete_measurement, owner, name)

    @asynccontextmanager
    async def build(self, owner: str) -> AsyncIterator[None]:
        """The body is cancelled if what it writes takes the organization past its quota."""

        async def check() -> None:
            await self.measure(owner)
            await self._database.read(quotas.check_storage, owner, 0)

        if await self.quota_mib(owner) is not None:
            await self.measure(owner)
            await self._database.read(quotas.check_storage, owner)
            async with background_task(periodic(_BUILD_SECONDS, check)):
                yield
        else:
            yield
        await self.measure(owner)

    async def measure(self, owner: str) -> None:
        began, size = time.time(), await self._builder.cache_bytes(owner)
        await self._database.write_unsynced(
            usage.set_measurement, owner, usage.BUILD_CACHE, size, began
        )

    async def run(self) -> None:
        """Catches up with evictions, and with what a server that died did not measure."""
        warning = "could not measure organizations' storage"
        await periodic(_EVERYONE_SECONDS, self._measure_everyone, first=0, warning=warning)

    async def _measure_everyone(self) -> None:
        for each in await self._database.read(accounts.all_organizations):
            await self.measure(each.id)
            if each.limits.storage_mib is not None:  # It reads every command's row.
                size = await self._database.read(usage.records_bytes, each.id)
                await self._database.write_unsynced(
                    usage.set_measurement, each.id, usage.RECORDS, size, time.time()
                )
        for digest in await self._database.read(templates.unsized_digests):
            with suppress(SpaceboxError, OSError, ValueError):  # Damage is for `doctor` to report.
                if release := await self._builder.describe(digest):
                    await self._database.write_unsynced(
                        templates.set_size, digest, release.size_bytes
                    )

    async def quota_mib(self, owner: str) -> int | None:
        return (await self._database.read(accounts.limits, owner)).storage_mib
