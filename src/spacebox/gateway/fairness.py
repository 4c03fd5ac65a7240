"""Limits each sandbox to its share of the gateway's one event loop, and to its bandwidth."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any

_QUANTUM_SECONDS = 0.002


class Share:
    """Deficit round robin: in each turn of the loop, a sandbox's tasks share one quantum."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.step_started = 0.0

    def spend(self, seconds: float) -> None:
        if not self.spent:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self.spent += max(seconds, 1e-9)

    def _next_turn(self) -> None:
        self.spent = max(0.0, self.spent - _QUANTUM_SECONDS)
        if self.spent:
            asyncio.get_running_loop().call_soon(self._next_turn)


# Tasks started while this is set, and their child tasks, are charged to this share.
current_share: ContextVar[Share | None] = ContextVar("current_share", default=None)


class _Metered(Coroutine[Any, Any, Any]):
    def __init__(self, job: Coroutine[Any, Any, Any], share: Share) -> None:
        self._job = job
        self._share = share

    def send(self, value: Any, /) -> Any:
        if self._share.spent > _QUANTUM_SECONDS:
            return None  # The task tries again next turn, as after `sleep(0)`.
        return self._step(self._job.send, value)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._step(self._job.throw, error)

    def close(self) -> None:
        self._job.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._job.__await__()

    def _step(self, resume: Callable[[Any], Any], value: Any) -> Any:
        self._share.step_started = began = time.perf_counter()
        try:
            return resume(value)
        finally:
            self._share.spend(time.perf_counter() - began)


def create_task(loop: asyncio.AbstractEventLoop, job: Any, **options: Any) -> asyncio.Task[Any]:
    """A task factory that charges each task to the current share."""
    share = current_share.get()
    return asyncio.Task(_Metered(job, share) if share else job, loop=loop, **options)


async def yield_if_due() -> None:
    """Yield if this step has used up its quantum. Call it in loops that might never block."""
    share = current_share.get()
    if share and time.perf_counter() - share.step_started > _QUANTUM_SECONDS:
        await asyncio.sleep(0)


class Throttle:
    """A token bucket for bytes, with a burst of a quarter of a second."""

    def __init__(self, bytes_per_second: int) -> None:
        self.bytes_per_second = bytes_per_second
        self.total_bytes = 0
        self._free_at = 0.0

    async def charge(self, size: int) -> None:
        self.total_bytes += size
        now = time.monotonic()
        self._free_at = max(self._free_at, now - 0.25) + size / self.bytes_per_second
        if self._free_at > now:
            await asyncio.sleep(self._free_at - now)
