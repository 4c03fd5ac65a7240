"""Lets a request wait for a sandbox or an operation to change, without polling."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_RECHECK_SECONDS = 60


def progress_of(operation_id: str) -> str:
    """Announced at each of its steps. Its own id is announced only at its end."""
    return f"{operation_id}/progress"


class Notifier:
    def __init__(
        self, relay: Callable[[Collection[str]], object] = len, recheck: float = _RECHECK_SECONDS
    ) -> None:
        """`relay` tells other replicas. Waiters look again after `recheck` seconds of no news."""
        self._relay = relay
        self._recheck = recheck
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def announce(self, *ids: str) -> None:
        self._relay(ids)
        self.wake(ids)

    def wake(self, ids: Collection[str]) -> None:
        for each in ids:
            if event := self._events.pop(each, None):
                event.set()

    def next(self, watched_id: str) -> asyncio.Event:
        """Set at its next change."""
        return self._events.setdefault(watched_id, asyncio.Event())

    async def wait(self, changed: asyncio.Event, seconds: float = _RECHECK_SECONDS) -> None:
        """Wait for an announcement, or until it is time to poll anyway."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, self._recheck)):
                await changed.wait()

    async def until(
        self,
        watched_id: str,
        read: Callable[[], Awaitable[T]],
        wanted: Callable[[T], bool],
        seconds: float,
    ) -> T:
        """Read again after each change. Returns the first wanted value, or the last one in time."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while True:
            changed = self.next(watched_id)
            value = await read()
            if wanted(value) or loop.time() >= deadline:
                return value
            await self.wait(changed, deadline - loop.time())

    async def eventually(
        self, watched_id: str, read: Callable[[], Awaitable[T]], wanted: Callable[[T], bool]
    ) -> T:
        while not wanted(value := await self.until(watched_id, read, wanted, _RECHECK_SECONDS)):
            pass
        return value
