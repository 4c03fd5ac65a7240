"""Sends a create request, and repeats it while the host has no capacity."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from spacebox.client.transport.api import Api, idempotency_header
from spacebox.client.transport.io import AsyncIo
from spacebox.model.errors import CapacityError, InvalidRequestError

# By default, a create gives up when the server's queue has not moved for this long.
STALL_SECONDS = 600
# Each request is short enough for any proxy. The first is shorter, to warn the user early.
_FIRST_WAIT_SECONDS, _LATER_WAIT_SECONDS = 3, 25
# An event loop's further creates wait in the client, where they use no connection.
_MAX_CONCURRENT_CREATES = 32


@dataclass
class _Batch:
    """The creates that one event loop has in progress with one server and API key."""

    slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_CONCURRENT_CREATES)
    )
    progressed_at: float = field(default_factory=time.monotonic)
    has_warned: bool = False


_batches: WeakValueDictionary[tuple[object, ...], _Batch] = WeakValueDictionary()


async def create_sandbox(
    api: Api,
    build_body: Callable[[], Awaitable[dict[str, Any]]],
    wait_for_capacity: float | None,
    on_progress: Callable[[str], Awaitable[None]] | None = None,
) -> Any:
    """Return the reply that holds the finished operation. `build_body` may make requests."""
    if wait_for_capacity == 0:
        return await api.operate("POST", "/sandboxes", await build_body(), None, on_progress)
    if wait_for_capacity is not None and not wait_for_capacity > 0:
        message = "wait_for_capacity must be a number of seconds, or 0"
        raise InvalidRequestError(message, field="wait_for_capacity")
    started, batch = time.monotonic(), _Batch()
    slot: AbstractAsyncContextManager[None] = nullcontext()
    if wait_for_capacity is None and isinstance(api.io, AsyncIo):
        batch = _batches.setdefault((asyncio.get_running_loop(), *api.identity), batch)
        slot = batch.slots

    def seconds_left() -> float:
        if wait_for_capacity is None:
            return max(started, batch.progressed_at) + STALL_SECONDS - time.monotonic()
        return started + wait_for_capacity - time.monotonic()

    headers, seconds = idempotency_header(), _FIRST_WAIT_SECONDS
    async with slot:
        body = await build_body()
        while True:
            wait = {"wait_for_capacity": f"{max(min(seconds, seconds_left()), 0.001):.3f}s"}
            try:
                accepted = await api.operate(
                    "POST", "/sandboxes", body | wait, headers, on_progress
                )
            except CapacityError as error:
                if (reason := error.details.get("reason")) == "queue_moving":
                    batch.progressed_at = time.monotonic()
                elif reason != "queue_still":
                    raise
                if seconds_left() <= 0:
                    raise
                if reason == "queue_still" and not batch.has_warned:
                    batch.has_warned = True
                    logging.getLogger("spacebox").warning("spacebox: waiting for room: %s", error)
                seconds = _LATER_WAIT_SECONDS
            else:
                batch.progressed_at = time.monotonic()
                return accepted
