"""Signals and deadlines, as exceptions that leave time to clear up."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# An exception can be swallowed, or its unwinding can hang, so it is raised again and again.
_REPEAT_SECONDS = 3


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


class Overdue(BaseException):
    """No Exception, so that nothing on the way takes it for an answer and tries again."""


class Interruptions:
    """Takes this process's signals over for good."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._held = self._timing = False
        for number in (*_STOPPING, signal.SIGALRM):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                signal.signal(number, self._handle)

    @contextmanager
    def held(self) -> Iterator[None]:
        """For work that must not be cut in two. A signal takes effect after it."""
        before, self._held = self._held, True
        try:
            yield
        finally:
            self._held = before
        self._raise_if_stopping()

    @contextmanager
    def allowed(self, seconds: float) -> Iterator[None]:
        """Within `held`, for work that may be cut, and may take at most `seconds`."""
        try:
            self._held, self._timing = False, True
            signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
            self._raise_if_stopping()
            yield
        finally:
            self._held, self._timing = True, False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _handle(self, number: int, _frame: object) -> None:
        if number != signal.SIGALRM:
            self._received = self._received or number
            if self._timing:
                signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        self._raise_if_stopping()
        if number == signal.SIGALRM and self._timing and not self._held:
            raise Overdue

    def _raise_if_stopping(self) -> None:
        if self._received and not self._held:
            raise Interrupted(self._received)
