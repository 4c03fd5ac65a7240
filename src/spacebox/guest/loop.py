"""The agent's event loop and worker threads.

asyncio would do, but an emulated guest translates every new code path on its first run, and that
time is added to each sandbox's first command.
"""

import os
import queue
import select
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from .requests import Header, Request

Callback = Callable[[], None]
Work = Callable[[], Header | bytes | None]

_WORKERS = 4


class Timer:
    def __init__(self, due: float, callback: Callback) -> None:
        self.due = due
        self.callback = callback


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callback] = {}
        self._timers: set[Timer] = set()
        self._finished: deque[Callback] = deque()
        self._jobs: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.watch(self._wakeup, select.EPOLLIN, self._run_finished)
        # Start the workers now: later, a fork bomb may have used up all the threads.
        for _ in range(_WORKERS):
            threading.Thread(target=self._work, daemon=True).start()

    def watch(self, fd: int, events: int, handler: Callback) -> None:
        if fd not in self._handlers:
            self._epoll.register(fd, events)
        self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(time.monotonic() + seconds, callback)
        self._timers.add(timer)
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer:
            self._timers.discard(timer)

    def run_in_thread(self, request: Request, work: Work) -> None:
        """Run blocking `work` on a worker, and answer `request` with its result or its error."""

        def job() -> None:
            try:
                result = work()
            except Exception as error:
                failure = error
                self._finished.append(lambda: request.fail(failure))
            else:
                header, data = (None, result) if isinstance(result, bytes) else (result, b"")
                self._finished.append(lambda: request.reply(header, data))
            os.eventfd_write(self._wakeup, 1)

        self._jobs.put(job)

    def run(self) -> None:
        while True:
            due = min((timer.due for timer in self._timers), default=None)
            timeout = -1 if due is None else min(3600, max(0, due - time.monotonic()))
            for fd, _ in self._epoll.poll(timeout):
                if handler := self._handlers.get(fd):
                    _call_logging_errors(handler)
            if due is not None and due <= (now := time.monotonic()):
                for timer in [timer for timer in self._timers if timer.due <= now]:
                    if timer in self._timers:
                        self._timers.remove(timer)
                        _call_logging_errors(timer.callback)

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _run_finished(self) -> None:
        os.eventfd_read(self._wakeup)
        while self._finished:
            _call_logging_errors(self._finished.popleft())


def _call_logging_errors(callback: Callback) -> None:
    """Never raise: if PID 1 exits, the whole sandbox ends."""
    try:
        callback()
    except Exception:
        traceback.print_exc(file=sys.stderr)
