"""Keeps replicas in step on what each holds in memory: who waits for what, and what was used."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from spacebox.control.operations.notifier import Notifier
from spacebox.control.sandboxes.activity import Activity
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.lifetime import Clocks
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import sandboxes

_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1
_CLOCKS_SECONDS = 0.5
# Longer than replicas' clocks may disagree.
_KEPT_SECONDS = 60


class Outbox:
    def __init__(self) -> None:
        self.topics: set[str] = set()
        self.any = asyncio.Event()

    def add(self, topics: Collection[str]) -> None:
        self.topics.update(topics)
        self.any.set()


@dataclass(frozen=True)
class EventBus:
    database: Database
    outbox: Outbox
    notifier: Notifier
    activity: Activity
    is_leading: Callable[[], bool]

    async def send(self) -> None:
        while await self.outbox.any.wait():
            await asyncio.sleep(_GATHER_SECONDS)
            self.outbox.any.clear()
            topics, self.outbox.topics = self.outbox.topics, set()
            try:
                await self.database.notify(topics)
            except SpaceboxError:
                self.outbox.add(topics)
                await asyncio.sleep(_RETRY_SECONDS)

    async def receive(self) -> None:
        """Words can be lost. Those who wait look again, and `Revocations` polls for streams."""
        async for topics in self.database.listen():
            self.notifier.wake(topics or ())
            self.activity.note_changes(topics or ())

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
                self.activity.forget_older(now - _KEPT_SECONDS)
            if not self.is_leading():
                self.activity.changed.clear()  # A new leader's timekeeper looks at everything.
