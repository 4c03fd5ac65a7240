"""Turns signals and deadlines into exceptions, and defers them during cleanup."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# An exception can be swallowed, or its unwinding can hang, so it is raised repeatedly.
_REPEAT_SECONDS = 3


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


class DeadlineExceeded(BaseException):
    """A deadline passed. It is not an `Exception`, so that retry loops don't catch it."""


class Interruptions:
    """Replaces this process's signal handlers permanently."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._deferring = self._timing = False
        for number in (*_STOP_SIGNALS, signal.SIGALRM):
            # Keep ignoring SIGHUP under nohup.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Defer signals until the block ends."""
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before
        self._raise_if_stopping()

    @contextmanager
    def allowed(self, seconds: float) -> Iterator[None]:
        """Inside `deferred`, let signals interrupt a block, and limit it to `seconds`."""
        try:
            self._deferring, self._timing = False, True
            signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
            self._raise_if_stopping()
            yield
        finally:
            self._deferring, self._timing = True, False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _handle(self, number: int, _frame: object) -> None:
        if number != signal.SIGALRM:
            self._received = self._received or number
            if self._timing:
                signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        self._raise_if_stopping()
        if number == signal.SIGALRM and self._timing and not self._deferring:
            raise DeadlineExceeded

    def _raise_if_stopping(self) -> None:
        if self._received and not self._deferring:
            raise Interrupted(self._received)
