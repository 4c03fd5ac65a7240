"""One command: reads its output, answers its readers, and reports its exit."""

import fcntl
import os
import select
import signal
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from resource import struct_rusage

from .. import wire
from ..input_writer import InputWriter
from ..loop import Loop, Timer
from ..platform import ProcessGroup
from ..requests import Header, Request
from .limits import Limiter
from .spawn import Terminal
from .spool import SEGMENT_BYTES, Spool

_READ_BYTES = 64 * 1024
_TERMINAL_READ_BYTES = 4095
_RETRY_SECONDS = 0.5
_BATCH_SECONDS = 0.01
_LINGER_SECONDS = 0.03
# How long an exit waits for descendants that hold the pipes, and how often it checks them.
_DESCENDANTS_SECONDS = 2
_IDLE_POLL_SECONDS = 0.01


class Process:
    def __init__(
        self,
        loop: Loop,
        args: Header,
        *,
        uid: int,
        pid: int,
        group: ProcessGroup,
        spool: Spool,
        stdin: InputWriter,
        pipes: dict[int, int],
        terminal: Terminal | None,
    ) -> None:
        """`pipes` maps our ends of the output pipes to the streams that they carry."""
        self.id: str = args["process"]
        # A service belongs to the template, so it does not count as use of the sandbox.
        self.is_service: bool = args.get("service", False)
        self.is_limited = args.get("limits") is not None
        self.terminal = terminal
        self.uid = uid
        self.pid = pid
        self.group = group
        self.owns_group = True
        self.spool = spool
        self.stdin = stdin
        self.exit: Header | None = None
        self._loop = loop
        self._pipes = pipes
        self._waiting: dict[Request, Timer] = {}
        self._pause_timer: Timer | None = None
        self._blocked = False
        self._last_read = 0.0
        self._timed_out = False
        self._reaped = False
        self._discarding = False
        self._deadline = (
            loop.call_later(args["timeout"], self._time_out) if args["timeout"] else None
        )
        self._pending_start: Request | None = None
        self._limiter = Limiter(loop, group, args.get("limits"), self.kill)

    def reply_to_start(self, request: Request) -> None:
        """Answer the start request, after a short wait if it asks to linger.

        A quick command then costs one wake-up and one reply with all its output, instead of six.
        """
        if request.args["linger"]:
            self._pending_start = request
            self._schedule_reads(_LINGER_SECONDS)
        else:
            self._watch_pipes()
            request.reply(self.status())

    def status(self) -> Header:
        return {
            "id": self.id,
            "pid": self.pid,
            "stdin_bytes": self.stdin.written,
            "last_seq": self.spool.last_seq,
            "exit": self.exit,
            "seconds": self._limiter.seconds(),
            "busy": self.is_service and not self._reaped and not self.group.is_asleep(),
        }

    @property
    def has_writers(self) -> bool:
        return bool(self._pipes)

    def discard_output(self) -> None:
        """Drop all output. The pipes stay open: closing them would kill background children."""
        self._discarding = True
        self.spool.clear()

    def output(self, request: Request) -> None:
        if request.args["after"] == self.spool.last_seq and self.exit is None:
            self.spool.read(request.args["reader"], request.args["after"])
            answer = partial(self._answer, request)
            self._waiting[request] = self._loop.call_later(wire.LONG_POLL_SECONDS, answer)
        else:
            self._answer(request)
        if self._blocked:
            self._schedule_reads()

    def send_signal(self, number: int, *, group: bool) -> None:
        if self.exit is None and (group or not self._reaped):
            with suppress(ProcessLookupError):
                os.kill(-self.pid if group else self.pid, number)

    def kill(self) -> None:
        """Kill the command. After its exit, this kills the children left in the background."""
        self.send_signal(signal.SIGKILL, group=True)
        if self.owns_group:
            with suppress(FileNotFoundError):
                self.group.kill()

    def hang_up(self) -> None:
        if self.terminal:
            self.stdin.close()
            for fd in list(self._pipes):
                self._close_pipe(fd)
            self.terminal.close()
            self.terminal = None

    def finish(self, wait_status: int, usage: struct_rusage, done: Callable[[], None]) -> None:
        """Handle the end of the first process, and call `done` once the exit is recorded.

        A descendant that holds the pipes may still be passing on output, as `tee` does. So the exit
        waits until the pipes are closed or all descendants are idle.
        """
        self._reaped = True
        self._loop.cancel(self._deadline)
        self.stdin.close()
        # Measure now, so that CPU used during the wait does not count against the limit.
        used = self._limiter.final_usage(usage)
        give_up_at = time.monotonic() + _DESCENDANTS_SECONDS

        def end() -> None:
            self._record_exit(wait_status, used)
            done()

        def poll(cpu_before: float) -> None:
            try:
                # A thread may wake another during the scan, but that shows as CPU time.
                asleep = self.group.is_asleep()
                cpu = self.group.cpu_seconds()
                idle = asleep and cpu == cpu_before and not self._has_unread_output()
            except OSError:  # Root in the guest can remove or hide the group's files.
                cpu, idle = cpu_before, False
            if idle or not self._pipes or time.monotonic() >= give_up_at:
                self._drain()
                end()
            else:
                self._loop.call_later(_IDLE_POLL_SECONDS, partial(poll, cpu))

        self._drain()
        if not self._pipes or (self.terminal and self.group.is_empty()):
            end()
        else:
            self._answer_waiting()
            self._schedule_reads()
            poll(-1)

    def _has_unread_output(self) -> bool:
        return any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)) != bytes(4) for fd in self._pipes)

    def _drain(self) -> None:
        for fd in list(self._pipes):
            # Bounded, because a background child may keep the pipe filled for ever.
            budget = SEGMENT_BYTES if self.terminal else fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)
            while budget > 0 and (size := self._read_pipe(fd)):
                budget -= size

    def _record_exit(self, wait_status: int, used: Header) -> None:
        self._limiter.kill_background()
        self.hang_up()
        code = os.waitstatus_to_exitcode(wait_status)
        timed_out = self._timed_out and code == -signal.SIGKILL
        limit = None if timed_out else self._limiter.exceeded
        if limit:
            code = -signal.SIGKILL  # Report a kill even if it exited before we could kill it.
        self.exit = {
            "code": code if code >= 0 else 128 - code,
            "status": "exited" if code >= 0 else "timed_out" if timed_out else "signaled",
            "signal": -code if code < 0 else None,
            "out_of_memory": code != 0 and self.group.ran_out_of_memory(),
            "ended_at": time.time(),
            "limit": limit,
            "usage": used,
            "last_seq": self.spool.last_seq,
        }
        self._answer_waiting()
        self._schedule_reads()

    def _time_out(self) -> None:
        self._timed_out = self._limiter.exceeded is None
        self.kill()

    def _watch_pipes(self) -> None:
        for fd in self._pipes:
            self._loop.watch(fd, select.EPOLLIN, partial(self._on_readable, fd))

    def _on_readable(self, fd: int) -> None:
        budget = SEGMENT_BYTES
        full = _TERMINAL_READ_BYTES if self.terminal else _READ_BYTES
        while budget > 0 and (size := self._read_pipe(fd)) >= full:
            budget -= size
        if fd in self._pipes:
            self._answer_waiting()
            now = time.monotonic()
            # Waking for each small write of a busy command would cost more than the command does.
            busy = not self.terminal and budget > 0 and now - self._last_read < 2 * _BATCH_SECONDS
            self._last_read = now
            if busy:
                with suppress(OSError):
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, SEGMENT_BYTES)
            self._schedule_reads(_BATCH_SECONDS if busy else None)

    def _read_pipe(self, fd: int) -> int:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal that was hung up.
            data = b""
        if not data:
            self._close_pipe(fd)
        elif not self._discarding and (kept := self._limiter.admit(data)):
            self.spool.append(self._pipes[fd], kept)
        return len(data)

    def _close_pipe(self, fd: int) -> None:
        self._loop.unwatch(fd)
        os.close(fd)
        del self._pipes[fd]

    def _schedule_reads(self, pause: float | None = None) -> None:
        """Resume reading the pipes, or stop for `pause` seconds, or while the spool is full."""
        if self._pending_start and not pause:
            self._answer_start(self._pending_start)
        self._blocked = not self.spool.enforce_limits() and (self.exit is None or self.has_writers)
        if self._blocked:
            pause = _RETRY_SECONDS
        was_paused, self._pause_timer = self._pause_timer, None
        self._loop.cancel(was_paused)
        if pause:
            self._pause_timer = self._loop.call_later(pause, self._schedule_reads)
            for fd in self._pipes:
                self._loop.unwatch(fd)
        elif was_paused:
            self._watch_pipes()

    def _answer_start(self, request: Request) -> None:
        self._pending_start = None
        output = self.spool.whole_output() if self.exit else None
        request.reply(self.status() | {"whole": output is not None}, output or b"")

    def _answer_waiting(self) -> None:
        for request in list(self._waiting):
            self._answer(request)

    def _answer(self, request: Request) -> None:
        self._loop.cancel(self._waiting.pop(request, None))
        first_seq, packed = self.spool.read(request.args["reader"], request.args["after"])
        header = {"first_seq": first_seq, "last_seq": self.spool.last_seq, "exit": self.exit}
        request.reply(header, packed)
