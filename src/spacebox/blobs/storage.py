"""Small objects by key, in S3 or a folder. Each call is retried, and ends in about 20 seconds."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote, urlsplit

from spacebox.blobs.backend import Backend, RefusedError, TransientError
from spacebox.blobs.folder import Folder
from spacebox.blobs.layout import SCRATCH
from spacebox.model.errors import HostError, UnavailableError

T = TypeVar("T")

RETRY_SECONDS = 18.0


class Storage:
    def __init__(self, url: str, backend: Backend, folder: Path | None = None) -> None:
        self.url = url
        self.folder = folder
        self._backend = backend
        self._answered_at = float("-inf")
        self._gave_up = (float("-inf"), "")

    @classmethod
    def open(cls, url: str, environ: Mapping[str, str]) -> Self:
        """Touches nothing yet. obstore takes what `environ` lacks from the process's own."""
        parts = urlsplit(url)
        plain = not (parts.query or parts.fragment or {"@", ":"} & set(parts.netloc))
        if plain and parts.scheme == "file" and not parts.netloc and parts.path.startswith("/"):
            return cls(url, Folder(folder := Path(unquote(parts.path))), folder)
        if not (plain and parts.scheme == "s3" and parts.netloc):
            raise HostError("the storage's URL must be like s3://BUCKET/PREFIX or file:///PATH")
        try:
            from spacebox.blobs.s3 import Bucket
        except ImportError as error:
            raise HostError("S3 needs `pip install 'spacebox[cluster]'`") from error
        return cls(url, Bucket(parts.netloc, parts.path.strip("/"), environ))

    async def check(self) -> None:
        """Write, read, list and delete."""
        key = f"{SCRATCH}/{uuid.uuid4().hex}"
        try:
            await self.put(key, b"check")
            read, listed = await self.get(key, 5), await self.listing(SCRATCH)
            await self.delete([key])
        except UnavailableError as error:
            raise HostError(f"{self.url} can't be used: {error.__cause__}") from error
        if read != b"check" or key not in listed:
            raise HostError(f"{self.url} can't be used: it does not show what was just written")

    async def put(self, key: str, data: bytes) -> None:
        await self._retried(lambda: self._backend.put(key, data))

    async def get(self, key: str, limit: int) -> bytes | None:
        """Read an object, or return None. One longer than `limit` comes back empty."""
        return await self._retried(lambda: self._backend.get(key, limit))

    async def delete(self, keys: list[str]) -> None:
        if keys:
            await self._retried(lambda: self._backend.delete(keys[:1000]))
            await self.delete(keys[1000:])

    async def listing(self, folder: str) -> dict[str, float]:
        """The keys under it at any depth, with when each was written."""
        return {key: when async for page in self.pages(folder) for key, when in page.items()}

    async def pages(self, folder: str) -> AsyncIterator[dict[str, float]]:
        """List keys in pages. After a failure it starts over, so a key may come twice."""
        budget, furthest = _RetryBudget(), 0
        while True:
            try:
                async with aclosing(self._backend.pages(folder)) as pages:
                    count = 0
                    while (page := await budget.limit(anext(pages, None))) is not None:
                        yield page
                        if (count := count + 1) > furthest:
                            budget, furthest = _RetryBudget(), count
                return
            except (TransientError, RefusedError) as error:
                await self._pause(budget, error)

    def fail_if_down_since(self, when: float) -> None:
        """Fail at once if storage went down while the work was queued, so timeouts don't add up."""
        gave_up_at, why = self._gave_up
        # One object that can't be read is no outage, if others could be meanwhile.
        if gave_up_at > max(when, self._answered_at + RETRY_SECONDS / 2):
            raise _unavailable(why)

    async def _retried(self, attempt: Callable[[], Awaitable[T]]) -> T:
        budget = _RetryBudget()
        while True:
            try:
                result = await budget.limit(attempt())
            except (TransientError, RefusedError) as error:
                await self._pause(budget, error)
            else:
                self._answered_at = time.monotonic()
                return result

    async def _pause(self, budget: "_RetryBudget", error: Exception) -> None:
        if isinstance(error, RefusedError):
            raise _unavailable(str(error)) from error
        if not await budget.pause():
            self._gave_up = time.monotonic(), str(error)
            raise _unavailable(str(error)) from error


class _RetryBudget:
    """Counts the time that failed attempts, and the pauses between them, have taken."""

    def __init__(self) -> None:
        self._left, self._pause = RETRY_SECONDS, 0.05

    async def limit(self, attempt: Awaitable[T]) -> T:
        # Half, so that one connection that hangs leaves time for another.
        seconds, began = min(self._left, RETRY_SECONDS / 2), time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                return await attempt
        except (TimeoutError, TransientError) as error:
            self._left -= time.monotonic() - began
            raise TransientError(str(error) or "no answer in time") from None

    async def pause(self) -> bool:
        """False if there is no time for another attempt."""
        seconds = random.uniform(0.5, 1) * self._pause
        self._left, self._pause = self._left - seconds, min(2 * self._pause, 2)
        if self._left < RETRY_SECONDS / 20:
            return False
        await asyncio.sleep(seconds)
        return True


def _unavailable(why: str) -> UnavailableError:
    return UnavailableError(f"the cluster's storage failed: {why}", reason="storage_unavailable")
