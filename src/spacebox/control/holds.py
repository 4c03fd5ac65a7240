"""Ephemeral sandboxes: deleted once no client has held them for a few seconds.

A hold is an open connection, so it ends with its client, however that dies.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spacebox.control.sandboxes import Sandboxes
from spacebox.model.errors import SpaceboxError
from spacebox.model.lifecycle import Action, State
from spacebox.store import sandboxes, snapshots


class Holds:
    def __init__(self, service: Sandboxes) -> None:
        self._service = service
        self._grace = service.settings.ephemeral_grace_seconds
        self._holders: Counter[str] = Counter()
        self._unheld_since: dict[str, float] = {}
        self._any = asyncio.Event()

    def expect(self, sandbox_id: str) -> None:
        """Start the clock on an ephemeral sandbox."""
        if not self._holders[sandbox_id]:
            self._unheld_since[sandbox_id] = time.monotonic()
            self._any.set()

    @contextmanager
    def hold(self, sandbox_id: str) -> Iterator[None]:
        self._holders[sandbox_id] += 1
        self._unheld_since.pop(sandbox_id, None)
        try:
            yield
        finally:
            self._holders -= Counter([sandbox_id])
            self.expect(sandbox_id)

    async def run(self) -> None:
        for sandbox_id in await self._service.database.read(sandboxes.ephemeral_ids):
            self.expect(sandbox_id)
        while await self._any.wait():
            await asyncio.sleep(min(1.0, self._grace / 2))
            for sandbox_id in list(self._unheld_since):
                with suppress(SpaceboxError):  # Tried again in a moment.
                    await self._consider(sandbox_id)
            if not self._unheld_since:
                self._any.clear()

    async def _consider(self, sandbox_id: str) -> None:
        sandbox = await self._service.database.read(sandboxes.get, sandbox_id)
        source = sandbox.spec.snapshot_id if sandbox else None
        snapshot = await self._service.database.read(snapshots.get, source) if source else None
        if sandbox_id not in self._unheld_since:
            return
        if sandbox is None or not sandbox.ephemeral or sandbox.state is State.DELETING:
            del self._unheld_since[sandbox_id]
        elif sandbox.state is State.CREATING or (snapshot and snapshot.kind == "fork"):
            # Its client may not know its id yet.
            self.expect(sandbox_id)
        elif time.monotonic() - self._unheld_since[sandbox_id] > self._grace:
            await self._service.act(sandbox.organization_id, sandbox_id, Action.DELETE)
