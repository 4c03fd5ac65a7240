"""A replica's leases: its own, which keeps its operations its own, and perhaps the leader's."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog

from spacebox.model.errors import SpaceboxError
from spacebox.store.database import Database, Transaction
from spacebox.store.queries.cluster import leases
from spacebox.util.tasks import first_completed, periodic

log = structlog.get_logger()

_LEADER = "leader"
# Shorter than a node's, since nothing is lost with a replica but time.
_LONGEST_SECONDS = 10


class Leadership:
    def __init__(self, database: Database, server_id: str, lease_seconds: float) -> None:
        self._database = database
        self._server_id = server_id
        self._seconds = min(lease_seconds, _LONGEST_SECONDS)
        self._leading_until = 0.0
        self._renewed = asyncio.Event()

    def is_leading(self) -> bool:
        return time.monotonic() < self._leading_until

    async def renew(self) -> None:
        def take(tx: Transaction) -> bool:
            leases.grant(tx, [self._server_id], self._server_id, self._seconds)
            return leases.acquire(tx, _LEADER, self._server_id, self._seconds)

        asked = time.monotonic()
        self._leading_until = asked + self._seconds if await self._database.write(take) else 0
        self._renewed.set()

    async def keep(self) -> None:
        await periodic(
            self._seconds / 4, self.renew, warning="could not renew this replica's lease"
        )

    async def resign(self) -> None:
        with suppress(SpaceboxError):
            await self._database.write(leases.release_all, self._server_id)

    async def while_leading(self, duties: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            await self._renewed.wait()
            self._renewed.clear()
            if self.is_leading():
                log.info("this replica leads")
                try:
                    await first_completed(duties(), self._until_lapsed())
                except* SpaceboxError as errors:  # They begin again at the next renewal.
                    log.warning("the leader's work is held up", why=str(errors.exceptions[0]))

    async def _until_lapsed(self) -> None:
        while self.is_leading():
            await asyncio.sleep(self._seconds / 10)
