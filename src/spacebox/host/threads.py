"""Threads that only the short steps of starting a sandbox may use.

All other blocking work shares the event loop's default threads. Snapshots, builds and deletes can
hold every one of those for minutes, and a create must not queue behind them.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_THREADS = ThreadPoolExecutor(thread_name_prefix="launch")


async def in_launch_thread(work: Callable[[*Ts], T], *args: *Ts) -> T:
    context = contextvars.copy_context()  # So that its log lines name the sandbox.
    return await asyncio.wrap_future(_THREADS.submit(lambda: context.run(work, *args)))
