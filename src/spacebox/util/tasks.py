"""Shapes of concurrency that asyncio lacks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def with_timeout(job: Awaitable[T], seconds: float) -> T:
    """Python 3.11's `wait_for` swallows a cancellation that comes just as its job ends."""
    async with asyncio.timeout(seconds):
        return await job


async def first_completed(*jobs: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever job ends first. The others are cancelled and waited for."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


@asynccontextmanager
async def background_task(job: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `job` for as long as the body runs. An error in either is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(job)
            yield
            task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
