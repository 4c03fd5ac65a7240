"""Holds a command's output in bounded memory, however much the guest sends."""

from collections import deque

MAX_CHARACTERS = 10 * 1024 * 1024


class Tail:
    """Keeps the last `limit` characters of a text, and counts what it drops."""

    def __init__(self, limit: int) -> None:
        self.dropped = 0
        self._pieces: deque[str] = deque()
        self._room = limit

    def add(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._room -= len(text)
        while self._room < 0:
            oldest = self._pieces.popleft()
            excess = min(len(oldest), -self._room)
            if excess < len(oldest):
                self._pieces.appendleft(oldest[excess:])
            self._room += excess
            self.dropped += excess

    def __str__(self) -> str:
        return "".join(self._pieces)


class ClippedOutput:
    """Keeps the start and the end of a text, and says how much it dropped between them."""

    def __init__(self, limit: int = MAX_CHARACTERS) -> None:
        self._head: list[str] = []
        self._head_room = limit // 2
        self._tail = Tail(limit - self._head_room)

    @property
    def dropped(self) -> int:
        return self._tail.dropped

    def add(self, text: str) -> None:
        start, rest = text[: self._head_room], text[self._head_room :]
        if start:
            self._head.append(start)
            self._head_room -= len(start)
        self._tail.add(rest)

    def __str__(self) -> str:
        gap = [f"\n[{self.dropped} characters left out]\n"] if self.dropped else []
        return "".join([*self._head, *gap, str(self._tail)])
