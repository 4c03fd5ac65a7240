"""What the API, the store and the host agree on about a full disk."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")

# False during a request that deletes nothing. The last of the spare room is not for those.
MAY_USE_LAST_ROOM: ContextVar[bool] = ContextVar("may_use_last_room", default=True)

# The `failure` of a sandbox that the node has paused, and will resume by itself.
PAUSED_FOR_ROOM = (
    "the host's disk was nearly full or refused a write; it resumes by itself once there is room"
)


class WithRoom(Protocol):
    def __call__(self, write: Callable[[], T], is_full: Callable[[Exception], bool], /) -> T:
        """Run `write`, and again with room made for it if it finds the disk full."""
