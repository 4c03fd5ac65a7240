"""Lets a request wait for a sandbox or an operation to change, without polling."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_RECHECK_SECONDS = 60


class Changes:
    def __init__(self) -> None:
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def announce(self, *ids: str) -> None:
        for each in ids:
            if event := self._events.pop(each, None):
                event.set()

    def next(self, watched_id: str) -> asyncio.Event:
        """Set at its next change."""
        return self._events.setdefault(watched_id, asyncio.Event())

    async def until(
        self,
        watched_id: str,
        read: Callable[[], Awaitable[T]],
        wanted: Callable[[T], bool],
        seconds: float,
    ) -> T:
        """Read again after each change. Returns the first wanted value, or the last one in time."""
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            changed = self.next(watched_id)
            value = await read()
            if wanted(value) or asyncio.get_running_loop().time() >= deadline:
                return value
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await changed.wait()

    async def eventually(
        self, watched_id: str, read: Callable[[], Awaitable[T]], wanted: Callable[[T], bool]
    ) -> T:
        while not wanted(value := await self.until(watched_id, read, wanted, _RECHECK_SECONDS)):
            pass
        return value
