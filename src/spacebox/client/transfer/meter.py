"""Counts a transfer's bytes, for the caller's progress and against a download's limit."""

import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from spacebox.client.transfer.download_limits import DownloadLimits

# Gets the bytes so far, and in all if that is known. In the async SDK it may be a coroutine.
OnProgress = Callable[[int, int | None], object]


@dataclass(frozen=True)
class Meter:
    on_progress: OnProgress | None = None
    total: int | None = None
    limits: DownloadLimits | None = None

    async def over(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Each attempt starts at 0, and one that gets through ends with two equal numbers."""
        done = 0
        await self._report(done, self.total)
        async for chunk in chunks:
            done += len(chunk)
            if self.limits:
                self.limits.check_bytes(done)
            yield chunk
            if done != self.total:
                await self._report(done, self.total if done < (self.total or 0) else None)
        await self._report(done, done)

    async def _report(self, done: int, total: int | None) -> None:
        if self.on_progress and inspect.isawaitable(outcome := self.on_progress(done, total)):
            await outcome
