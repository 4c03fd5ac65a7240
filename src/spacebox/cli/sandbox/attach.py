"""Connects a command in a sandbox to our stdin, stdout, stderr and signals."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TypeVar

from spacebox import Process, SpaceboxError
from spacebox.client.files.transfer.sources import CHUNK_BYTES
from spacebox.model.sandbox import advice
from spacebox.util.terminal import say

T = TypeVar("T")

# The guest is Linux, and the client's own signal numbers may differ.
_FORWARDED = {"SIGHUP": 1, "SIGINT": 2, "SIGTERM": 15}
_BROKEN_PIPE = 128 + 13
_ERRORS_SEARCHED = 2000
_EXPLANATIONS = {
    "timeout": "the command timed out",
    "cpu_limit": "the command used up its CPU time",
    "oom": f"the command ran out of memory; {advice.ADD_MEMORY}",
    "output_limit": "the command printed more than it may",
}


def connect(process: Process, *, interactive: bool) -> int:
    """Relay the command's input and output until it ends, and return our exit code."""
    process.lossless = True
    last_errors = ""
    try:
        with _forwarding_signals(process):
            if interactive:
                in_background(lambda: _pass_stdin(process))
            for output in process:
                write_all(1 if output.stream == "stdout" else 2, output.data)
                if output.stream == "stderr":
                    last_errors = (last_errors + output.text)[-_ERRORS_SEARCHED:]
    except BaseException as error:
        with suppress(SpaceboxError):
            process.kill()
        if isinstance(error, BrokenPipeError):  # As in `spacebox run -- yes | head`.
            return _BROKEN_PIPE
        raise
    result = process.wait()
    if result.reason in _EXPLANATIONS:
        say(_EXPLANATIONS[result.reason])
    elif result.exit_code and advice.NO_SPACE in last_errors:
        say(f"a disk is full; {advice.GROW_DISK}")
    if result.hit_process_limit:
        say("the command was refused a process or a thread")
    return result.exit_code


def in_background(job: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(SpaceboxError):  # The command has ended, or the output's reader reports it.
            job()

    threading.Thread(target=run, daemon=True).start()


def read_stdin() -> Iterator[bytes]:
    # Bypass sys.stdin: a thread that holds its lock would abort the interpreter's exit.
    with suppress(OSError):
        while chunk := _retry_when_ready(lambda: os.read(0, CHUNK_BYTES), [0], []):
            yield chunk


def _pass_stdin(process: Process) -> None:
    for chunk in read_stdin():
        process.write(chunk)
    process.close_stdin()


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[_retry_when_ready(partial(os.write, fd, view), [], [fd]) :]


def _retry_when_ready(call: Callable[[], T], readable: list[int], writable: list[int]) -> T:
    """Retry a call that would block: another process may have made our pipes non-blocking."""
    while True:
        try:
            return call()
        except BlockingIOError:
            select.select(readable, writable, [])


def exiting_on_signals() -> AbstractContextManager[None]:
    """Raise SystemExit on a signal, so that a command that is being started gets killed."""

    def exit_now(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    return _handling_signals(exit_now)


def _forwarding_signals(process: Process) -> AbstractContextManager[None]:
    """Forward the first signal to the command's process group. The second kills it and exits."""
    signalled = False

    def forward(number: int, _: object) -> None:
        nonlocal signalled
        if signalled:
            raise SystemExit(128 + number)
        signalled = True
        # Use a thread: this handler may have interrupted the HTTP client while it holds a lock.
        in_background(lambda: process.signal(_FORWARDED[signal.Signals(number).name], group=True))

    return _handling_signals(forward)


@contextmanager
def _handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    previous = {number: signal.getsignal(number) for number in numbers}
    for number, handler in previous.items():
        if handler is not signal.SIG_IGN:  # Leave ignored signals ignored, as nohup expects.
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
