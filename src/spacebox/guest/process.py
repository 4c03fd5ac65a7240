"""One command: its pipes, its readers and its end."""

import fcntl
import os
import select
import signal
import time
from contextlib import suppress
from functools import partial

from . import wire
from .cgroups import Group
from .loop import Loop, Timer
from .requests import Header, Request
from .spool import Spool
from .stdin import Stdin

_READ_BYTES = 64 * 1024
_RETRY_SECONDS = 0.5


class Process:
    def __init__(
        self,
        loop: Loop,
        process_id: str,
        pid: int,
        group: Group,
        spool: Spool,
        stdin: Stdin,
        pipes: dict[int, int],
        timeout: float | None,
    ) -> None:
        """`pipes` maps our ends of the output pipes to the streams that they carry."""
        self.id = process_id
        self.pid = pid
        self.group = group
        self.spool = spool
        self.stdin = stdin
        self.exit: Header | None = None
        self._loop = loop
        self._pipes = pipes
        self._waiting: dict[Request, Timer] = {}
        self._held: Timer | None = None
        self._timed_out = False
        self._deadline = loop.later(timeout, self._time_out) if timeout else None
        self._watch_pipes()

    def status(self) -> Header:
        return {"id": self.id, "pid": self.pid, "exit": self.exit}

    def output(self, request: Request) -> None:
        if request.args["after"] == self.spool.last_seq and self.exit is None:
            self.spool.read(request.args["reader"], request.args["after"])
            answer = partial(self._answer, request)
            self._waiting[request] = self._loop.later(wire.LONG_POLL_SECONDS, answer)
        else:
            self._answer(request)
        if self._held:
            self._settle()

    def send_signal(self, number: int, *, group: bool) -> None:
        if self.exit is None:
            with suppress(ProcessLookupError):
                os.kill(-self.pid if group else self.pid, number)

    def kill(self) -> None:
        if self.exit is None:
            self.send_signal(signal.SIGKILL, group=True)
            self.group.kill()

    def finish(self, wait_status: int) -> None:
        """All that the command wrote is in the pipes by now, so it is spooled before the exit."""
        self._loop.cancel(self._deadline)
        self.stdin.close()
        for fd in list(self._pipes):
            # Bounded, because a background child may keep the pipe filled for ever.
            budget = fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)
            while budget > 0 and (size := self._take(fd)):
                budget -= size
        code = os.waitstatus_to_exitcode(wait_status)
        killed = self._timed_out and code == -signal.SIGKILL
        self.exit = {
            "code": code if code >= 0 else 128 - code,
            "status": "exited" if code >= 0 else "timed_out" if killed else "signaled",
            "signal": -code if code < 0 else None,
            "out_of_memory": code != 0 and self.group.ran_out_of_memory(),
            "ended_at": time.time(),
        }
        self._answer_waiting()
        self._settle()

    def _time_out(self) -> None:
        self._timed_out = True
        self.kill()

    def _watch_pipes(self) -> None:
        for fd in self._pipes:
            self._loop.watch(fd, select.EPOLLIN, partial(self._on_readable, fd))

    def _on_readable(self, fd: int) -> None:
        if self._take(fd) and self.exit is None:
            self._answer_waiting()
            self._settle()

    def _take(self, fd: int) -> int:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        if not data:
            self._loop.unwatch(fd)
            os.close(fd)
            del self._pipes[fd]
        elif self.exit is None:
            # After the exit it is discarded: closing the pipe would kill background children.
            self.spool.append(self._pipes[fd], data)
        return len(data)

    def _settle(self) -> None:
        """Stop reading the pipes while the spool can't take more, and go on when it can."""
        has_room = self.spool.settle() or self.exit is not None
        if self._held:
            self._loop.cancel(self._held)
            self._held = None
            if has_room:
                self._watch_pipes()
        if not has_room:
            self._held = self._loop.later(_RETRY_SECONDS, self._settle)
            for fd in self._pipes:
                self._loop.unwatch(fd)

    def _answer_waiting(self) -> None:
        for request in list(self._waiting):
            self._answer(request)

    def _answer(self, request: Request) -> None:
        self._loop.cancel(self._waiting.pop(request, None))
        first_seq, packed = self.spool.read(request.args["reader"], request.args["after"])
        header = {"first_seq": first_seq, "last_seq": self.spool.last_seq, "exit": self.exit}
        request.reply(header, packed)
