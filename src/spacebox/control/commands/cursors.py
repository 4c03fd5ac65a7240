"""Event ids on a command's stream.

An id says which chunk a reader has reached. Ids must only ever rise, even when a bad one makes us
replay from the start, so each such replay moves to a new generation:

    id = generation * 2**39 + 2 * seq       a chunk
    id = generation * 2**39 + 2 * seq - 1   a resync notice just before that chunk
"""

from dataclasses import dataclass
from typing import Self

_SPAN = 2**39
_GENERATIONS = 2**14  # So that ids stay below 2**53, which JavaScript can hold.


@dataclass(frozen=True)
class Cursor:
    generation: int = 1
    seq: int = 0

    @classmethod
    def parse(cls, event_id: int) -> Self | None:
        """Parse an event id, or return None if no stream could have issued it."""
        generation, position = divmod(event_id, _SPAN)
        return cls(generation, position // 2) if 0 < generation < _GENERATIONS else None

    @property
    def id(self) -> int:
        return self.generation * _SPAN + 2 * self.seq

    @property
    def resync_id(self) -> int:
        return self.id + 1

    def at(self, seq: int) -> Self:
        return type(self)(self.generation, seq)

    def rewound(self) -> Self:
        return type(self)(self.generation % (_GENERATIONS - 1) + 1)
