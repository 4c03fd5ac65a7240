"""Keeps replicas in step on what each holds in memory: who waits for what, and what was used."""

import asyncio
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from spacebox.control.activity import Activity
from spacebox.control.changes import Changes
from spacebox.model.errors import SpaceboxError
from spacebox.model.lifetime import Clocks
from spacebox.store import exposures, sandboxes, sessions
from spacebox.store.database import Database, Transaction

_PORT = re.compile(r"[0-9]{1,5}")
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1
_CLOCKS_SECONDS = 0.5
# How long a connection can be dead before we know, and how far replicas' clocks may disagree.
_BLIND_SECONDS = 60


class Outbox:
    def __init__(self) -> None:
        self.words: set[str] = set()
        self.any = asyncio.Event()

    def add(self, words: Collection[str]) -> None:
        self.words.update(words)
        self.any.set()


@dataclass(frozen=True)
class Relay:
    database: Database
    outbox: Outbox
    changes: Changes
    activity: Activity
    is_leading: Callable[[], bool]

    async def send(self) -> None:
        while await self.outbox.any.wait():
            await asyncio.sleep(_GATHER_SECONDS)
            self.outbox.any.clear()
            words, self.outbox.words = self.outbox.words, set()
            try:
                await self.database.notify(words)
            except SpaceboxError:
                self.outbox.add(words)
                await asyncio.sleep(_RETRY_SECONDS)

    async def receive(self) -> None:
        heard = time.time()
        async for words in self.database.listen():
            if words is None:
                words = await self._missed(heard - _BLIND_SECONDS)
            heard = time.time()
            self.changes.wake(words)
            self.activity.note_changes(words)

    async def store_clocks(self) -> None:
        def store(tx: Transaction, noted: dict[str, Clocks]) -> None:
            for sandbox_id, clocks in sorted(noted.items()):
                sandboxes.set_clocks(tx, sandbox_id, clocks)

        since = 0.0
        while True:
            await asyncio.sleep(_CLOCKS_SECONDS)
            now = time.time()
            with suppress(SpaceboxError):
                if noted := self.activity.noted_since(since):
                    await self.database.write(store, noted)
                since = now
                self.activity.forget_older(now - _BLIND_SECONDS)
            if not self.is_leading():
                self.activity.changed.clear()  # A new leader's timekeeper looks at everything.

    async def _missed(self, since: float) -> list[str]:
        """Those who wait look again by themselves. But an open stream must be told to end."""

        def ended(tx: Transaction, key: str) -> bool:
            if not key.startswith("sbx_") or not key.isprintable():
                return False
            if "/" in key:
                session = sessions.get(tx, *key.split("/", 1))
                return session is not None and session.revoked
            sandbox_id, _, port = key.partition(":")
            exposure = exposures.get(tx, sandbox_id, int(port)) if _PORT.fullmatch(port) else None
            changed = exposure and exposure.updated_at > max(since, exposure.created_at)
            return bool(changed)

        while True:
            watched = self.changes.watched()
            with suppress(SpaceboxError):
                return await self.database.read(
                    lambda tx, w: [k for k in w if ended(tx, k)], watched
                )
            await asyncio.sleep(_RETRY_SECONDS)
