"""Concurrency helpers that asyncio lacks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar

from spacebox.model.errors import SpaceboxError
from spacebox.util.redaction import loggable

T = TypeVar("T")


async def with_timeout(job: Awaitable[T], seconds: float) -> T:
    """Like `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation."""
    async with asyncio.timeout(seconds):
        return await job


async def first_completed(*jobs: Coroutine[Any, Any, T]) -> T:
    """Return the result of the job that ends first, after cancelling and awaiting the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def uninterrupted(job: Coroutine[Any, Any, None]) -> None:
    """Run `job` to its end, deferring any cancellation until then."""
    task, cancelled = asyncio.create_task(job), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    task.result()
    if cancelled:
        raise cancelled


async def periodic(
    seconds: float,
    job: Callable[[], Awaitable[object]],
    *,
    first: float | None = None,
    warning: str | None = None,
) -> NoReturn:
    """Run `job` for ever, with a pause before each run. `first` sets the length of the first pause.

    An error ends the loop. With `warning`, a SpaceboxError or an OSError is logged under that
    message instead, since outages and full disks pass. Any other error is a bug, and is raised.
    """
    await asyncio.sleep(seconds if first is None else first)
    while True:
        try:
            await job()
        except (SpaceboxError, OSError) as error:
            if warning is None:
                raise
            import structlog  # Not at the top: the gateway uses this module, and must start fast.

            structlog.get_logger().warning(warning, why=loggable(error))
        await asyncio.sleep(seconds)


@asynccontextmanager
async def background_task(job: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `job` while the body runs. An error in either is raised without an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(job)
            yield
            task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
