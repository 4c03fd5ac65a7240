"""Concurrent work that has wholly ended by the time it fails or is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def run_workers(count: int, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """The first failure ends the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(worker())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return
    raise first


async def for_each(items: Iterable[T], count: int, work: Callable[[T], Awaitable[None]]) -> None:
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    await run_workers(count, worker)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A cancellation waits for it, so its files can then be closed or removed."""
    running = asyncio.get_running_loop().run_in_executor(None, lambda: work(*args, **kwargs))
    cancelled = None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        running.exception()  # Or it would be logged as unseen.
        raise cancelled
    return running.result()
