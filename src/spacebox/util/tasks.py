"""Concurrency helpers that asyncio lacks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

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
