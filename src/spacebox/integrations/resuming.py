"""For sandboxes that a framework may come back to: their deadline, and waking them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from spacebox.client.arguments import duration
from spacebox.client.sandbox.create_request import STALL_SECONDS
from spacebox.model.errors import CapacityError

T = TypeVar("T")

KEEP_SECONDS = 24 * 3600
# Short, since a sandbox whose run is over holds its room on the host until then.
IDLE_SECONDS = 60
# How long a command that nobody waits for can keep its sandbox from idling.
_BUSY_SECONDS = 24 * 3600
_ROOM_POLL_SECONDS = 1


def deadline(keep_seconds: float) -> dict[str, Any]:
    """An `auto_lifecycle`: suspend when idle, wake on use, and delete after that long unused."""
    stages = [("delete", keep_seconds)]
    if keep_seconds > IDLE_SECONDS:
        stages.insert(0, ("suspend", IDLE_SECONDS))
    return {
        "wake": {"on": ["access"]},
        "condition_sets": {
            "access_idle": {"kind": "inactivity", "activity_source": "access"},
            "guest_activity": {
                "kind": "guest_activity",
                "max_guest_idle_extension": f"{_BUSY_SECONDS}s",
            },
        },
        "stages": [
            {"condition_set": "access_idle", "at": duration("keep_seconds", at), "action": action}
            for action, at in stages
        ],
    }


async def when_there_is_room(use: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Repeat a call that wakes a sandbox while the host is full. The server queues only creates."""
    give_up = time.monotonic() + (STALL_SECONDS if seconds is None else seconds)
    while True:
        try:
            return await use()
        except CapacityError:
            if time.monotonic() >= give_up:
                raise
        await asyncio.sleep(_ROOM_POLL_SECONDS)
