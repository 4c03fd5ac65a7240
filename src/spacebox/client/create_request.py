"""Asks for a sandbox, and waits for a full host to have room for it."""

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

# Unless told otherwise, a create waits until the queue has stood still for this long.
STANDSTILL_SECONDS = 600
# Each request is short enough for any proxy, and the first for a person to be told soon.
_FIRST_SECONDS, _LATER_SECONDS = 3, 25
# The rest of an event loop's creates wait here, where they need no connection each.
_ASKING_AT_ONCE = 32


@dataclass
class _Batch:
    """The creates that one event loop has under way with one server and key."""

    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_ASKING_AT_ONCE))
    moved_at: float = field(default_factory=time.monotonic)
    has_said_so: bool = False


_batches: WeakValueDictionary[tuple[object, ...], _Batch] = WeakValueDictionary()


async def ask_for_sandbox(
    api: Api, describe: Callable[[], Awaitable[dict[str, Any]]], patience: float | None
) -> Any:
    """Returns the reply with the finished operation. `describe` may make requests of its own."""
    if patience == 0:
        return await api.operate("POST", "/sandboxes", await describe())
    if patience is not None and not patience > 0:
        message = "wait_for_capacity must be a number of seconds, or 0"
        raise InvalidRequestError(message, field="wait_for_capacity")
    started, batch = time.monotonic(), _Batch()
    turn: AbstractAsyncContextManager[None] = nullcontext()
    if patience is None and isinstance(api.io, AsyncIo):
        batch = _batches.setdefault((asyncio.get_running_loop(), *api.identity), batch)
        turn = batch.turns

    def seconds_left() -> float:
        if patience is None:
            return max(started, batch.moved_at) + STANDSTILL_SECONDS - time.monotonic()
        return started + patience - time.monotonic()

    once, seconds = idempotency_header(), _FIRST_SECONDS
    async with turn:
        body = await describe()
        while True:
            wait = {"wait_for_capacity": f"{max(min(seconds, seconds_left()), 0.001):.3f}s"}
            try:
                accepted = await api.operate("POST", "/sandboxes", body | wait, once)
            except CapacityError as error:
                if (reason := error.details.get("reason")) == "queue_moving":
                    batch.moved_at = time.monotonic()
                elif reason != "queue_still":
                    raise
                if seconds_left() <= 0:
                    raise
                if reason == "queue_still" and not batch.has_said_so:
                    batch.has_said_so = True
                    logging.getLogger("spacebox").warning("spacebox: waiting for room: %s", error)
                seconds = _LATER_SECONDS
            else:
                batch.moved_at = time.monotonic()
                return accepted
