"""The table of commands: starts them, reaps them, and expires the finished ones."""

import json
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from .. import users
from ..input_writer import InputWriter
from ..loop import Loop, Timer
from ..platform import ProcessGroup, ProcessGroups
from ..requests import Request, RequestError
from .process import Process
from .spawn import Terminal, spawn
from .spool import Spool, SpoolStore

MAX_RUNNING = 256
MAX_FINISHED = 4096
RETENTION_SECONDS = 7 * 24 * 3600
_FINISHED_MEMORY_BYTES = 4 * 1024 * 1024
_SMALL_OUTPUT_BYTES = 512
# Readers get a longer timeout while the server is disconnected, since they can't reach us.
_DISCONNECTED_TIMEOUT_SECONDS = 120


class ProcessTable:
    def __init__(
        self, loop: Loop, groups: ProcessGroups, scratch: int, is_connected: Callable[[], bool]
    ) -> None:
        self._loop = loop
        self._is_connected = is_connected
        self._groups = groups
        disk = os.fstatvfs(scratch)
        self._store = SpoolStore(scratch, disk.f_blocks * disk.f_frsize // 4, self._evict_finished)
        self._by_id: dict[str, Process] = {}
        self._running: dict[str, Process] = {}
        self._by_pid: dict[int, Process] = {}
        self._finished: list[Process] = []
        self._with_large_output: list[Process] = []
        # By process id, the JSON of arguments and variables that are too large for one frame.
        self._parts: dict[str, dict[int, bytes]] = {}
        self._cleanup_timer: Timer | None = None
        self._frozen = False
        self._started = 0
        self._output_cap = 0
        self._stall_seconds = 0.0
        self._null = os.open("/dev/null", os.O_RDONLY)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        loop.watch(self._signals, select.EPOLLIN, self._reap)

    def handlers(self) -> dict[str, Callable[[Request], None]]:
        return {
            "start": self._start,
            "command_part": self._add_part,
            "status": lambda request: request.reply(self._find(request).status()),
            "running": self._list_running,
            "activity": self._activity,
            "output": lambda request: self._find(request).output(request),
            "keep_reading": self._keep_reading,
            "stdin": lambda request: self._find(request).stdin.write(request),
            "close_stdin": self._close_stdin,
            "resize": self._resize,
            "hang_up": self._hang_up,
            "signal": self._signal,
            "kill": self._kill,
        }

    def configure(self, output_cap: int, stall_seconds: float) -> None:
        self._output_cap, self._stall_seconds = output_cap, stall_seconds

    def renew_readers(self) -> None:
        for process in self._running.values():
            process.spool.renew()

    def drop_parts(self) -> None:
        self._parts.clear()

    def freeze(self, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen = frozen
            self._groups.freeze_all(frozen)

    def kill_all(self) -> None:
        self._groups.kill_all()

    def forget_finished(self) -> None:
        self._loop.cancel(self._cleanup_timer)
        self._cleanup_timer, self._started = None, 0
        while self._finished:
            self._forget_oldest()

    def freeze_services(self) -> None:
        """Freeze what is running, so that a clone runs nothing before it is reseeded."""
        self.freeze(self._groups.any_process())

    def _activity(self, request: Request) -> None:
        running = sum(not process.is_service for process in self._running.values())
        request.reply({"running": running, "started": self._started})

    def _add_part(self, request: Request) -> None:
        self._parts.setdefault(request.args["process"], {})[request.args["offset"]] = request.data
        request.reply()

    def _start(self, request: Request) -> None:
        if parts := self._parts.pop(request.args["process"], None):
            request.args |= json.loads(b"".join(parts[offset] for offset in sorted(parts)))
        if process := self._by_id.get(request.args["process"]):
            request.reply(process.status())
        else:
            self._spawn(request).reply_to_start(request)

    def _list_running(self, request: Request) -> None:
        request.reply({"processes": [process.status() for process in self._running.values()]})

    def _keep_reading(self, request: Request) -> None:
        self._find(request).spool.renew(request.args["reader"])
        request.reply()

    def _close_stdin(self, request: Request) -> None:
        if (process := self._find(request)).terminal:
            raise RequestError("invalid_request", "a terminal's input can't be closed; send Ctrl-D")
        process.stdin.close()
        request.reply()

    def _resize(self, request: Request) -> None:
        if (process := self._find(request)).terminal:
            process.terminal.resize(request.args["size"])
        elif process.exit is None:
            raise RequestError("invalid_request", "the process has no terminal", reason="no_pty")
        request.reply()

    def _hang_up(self, request: Request) -> None:
        self._find(request).hang_up()
        request.reply()

    def _signal(self, request: Request) -> None:
        self._find(request).send_signal(request.args["number"], group=request.args["group"])
        request.reply()

    def _kill(self, request: Request) -> None:
        self._find(request).kill()
        request.reply()

    def _find(self, request: Request) -> Process:
        if process := self._by_id.get(request.args["process"]):
            return process
        raise RequestError("not_found", "the sandbox has no such process", resource="process")

    def _spawn(self, request: Request) -> Process:
        if len(self._running) >= MAX_RUNNING:
            raise RequestError("rate_limited", f"{MAX_RUNNING} commands are already running")
        args = request.args
        user = users.lookup(args["user"])
        with ExitStack() as child_ends, ExitStack() as on_failure:

            def pipe(*, we_read: bool) -> tuple[int, int]:
                ours, theirs = os.pipe() if we_read else reversed(os.pipe())
                on_failure.callback(os.close, ours)
                child_ends.callback(os.close, theirs)
                os.set_blocking(ours, False)
                os.fchown(theirs, user.uid, user.gid)  # Lets the user open /dev/stdout.
                return ours, theirs

            terminal = Terminal(user, args["pty"]) if args.get("pty") else None
            stdin: int | None
            streams: list[int] | str
            if terminal:
                on_failure.callback(terminal.close)
                stdin, stdout = os.dup(terminal.master), os.dup(terminal.master)
                on_failure.callback(os.close, stdin)
                on_failure.callback(os.close, stdout)
                pipes, streams = {stdout: 1}, terminal.path
            else:
                stdin, child_in = pipe(we_read=False) if args["stdin"] else (None, self._null)
                (stdout, child_out), (stderr, child_err) = pipe(we_read=True), pipe(we_read=True)
                pipes, streams = {stdout: 1, stderr: 2}, [child_in, child_out, child_err]
            limits = args.get("limits")
            group = self._groups.acquire(fresh=limits is not None)
            on_failure.callback(self._release_group, group, reusable=limits is None)
            if limits is not None:
                group.limit(limits["memory_mib"], limits["processes"])
            with self._limited_commands_frozen(user):
                pid = spawn(args["argv"], args["cwd"], args["env"], user, group, streams)
            on_failure.pop_all()
        spool = Spool(self._store, self._output_cap, self._reader_timeout)
        process = Process(
            self._loop,
            args,
            uid=user.uid,
            pid=pid,
            group=group,
            spool=spool,
            stdin=InputWriter(self._loop, stdin),
            pipes=pipes,
            terminal=terminal,
        )
        self._by_id[process.id] = self._running[process.id] = self._by_pid[pid] = process
        self._started += 1
        return process

    @contextmanager
    def _limited_commands_frozen(self, user: users.User) -> Iterator[None]:
        """Freeze the user's limited commands, which could hang us by stopping our new child."""
        with ExitStack() as stack:
            for process in self._running.values():
                if process.is_limited and process.uid == user.uid:
                    process.group.freeze(True)
                    stack.callback(process.group.freeze, False)
            yield

    def _reader_timeout(self) -> float:
        return self._stall_seconds if self._is_connected() else _DISCONNECTED_TIMEOUT_SECONDS

    def _reap(self) -> None:
        os.read(self._signals, 4096)
        with suppress(ChildProcessError):
            while True:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
                if pid == 0:
                    return
                if process := self._by_pid.pop(pid, None):
                    process.finish(wait_status, usage, partial(self._on_finished, process))

    def _on_finished(self, process: Process) -> None:
        del self._running[process.id]
        self._finished.append(process)
        spool = process.spool
        if spool.memory > _SMALL_OUTPUT_BYTES or spool.on_disk or process.has_writers:
            self._with_large_output.append(process)
        # A group's count of out-of-memory kills can't be reset.
        reusable = not (process.is_limited or process.group.ran_out_of_memory())
        process.owns_group = not self._release_group(process.group, reusable=reusable)

    def _release_group(self, group: ProcessGroup, *, reusable: bool) -> bool:
        if self._cleanup_timer is None or self._cleanup_timer.due > time.monotonic() + 1:
            self._schedule_cleanup(1)
        return self._groups.release(group, reusable=reusable)

    def _schedule_cleanup(self, seconds: float) -> None:
        self._loop.cancel(self._cleanup_timer)
        self._cleanup_timer = self._loop.call_later(seconds, self._clean_up)

    def _clean_up(self) -> None:
        """Do the housekeeping, on a timer so that no command waits for it."""
        self._schedule_cleanup(600)
        self._groups.sweep()
        expired = time.time() - RETENTION_SECONDS
        while self._finished and (
            len(self._finished) > MAX_FINISHED or _ended_at(self._finished[0]) < expired
        ):
            self._forget_oldest()
        # Skip spools that still have writers, or each pass would write a tiny file.
        in_memory = [
            p.spool for p in self._with_large_output if p.spool.memory and not p.has_writers
        ]
        for spool in in_memory:
            spool.seal()
            spool.enforce_limits()
        held = sum(spool.memory for spool in in_memory)
        for spool in in_memory:  # Output is still in memory only if the disk is full.
            if held > _FINISHED_MEMORY_BYTES and not spool.has_readers():
                held -= spool.memory
                spool.clear()

    def _forget_oldest(self) -> None:
        process = self._finished.pop(0)
        process.discard_output()
        del self._by_id[process.id]
        if self._with_large_output and self._with_large_output[0] is process:
            del self._with_large_output[0]

    def _evict_finished(self, requester: Spool) -> bool:
        for process in self._with_large_output:
            spool = process.spool
            if spool is not requester and spool.on_disk and not spool.has_readers():
                spool.clear()
                if not process.has_writers:
                    self._with_large_output.remove(process)
                return True
        return False


def _ended_at(process: Process) -> float:
    assert process.exit
    return float(process.exit["ended_at"])
