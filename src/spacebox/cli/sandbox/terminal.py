"""Connects a terminal in a sandbox to the local terminal."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from spacebox import OutputLostError, Process, Sandbox, SpaceboxError
from spacebox.cli.sandbox.attach import in_background, read_stdin, write_all
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import say

# Not a login shell: Debian's profile would replace the PATH that the template set.
SHELL = ["/bin/sh", "-c", "if command -v bash > /dev/null; then exec bash; fi; exec /bin/sh"]
_END_OF_INPUT = b"\x04"


class _Detached(BaseException):
    pass


def size() -> tuple[int, int]:
    if sys.platform == "win32":
        raise InvalidRequestError("terminals are not offered on Windows; use WSL")
    for fd in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return columns or 80, rows or 24
    return 80, 24


def connect(box: Sandbox, process: Process, *, detachable: bool) -> int:
    """Relay the terminal until it ends or the user detaches, and return our exit code."""
    process.lossless = True
    try:
        with _raw_mode(), _handling_signals(process):
            in_background(lambda: _pass_keys(process, detachable=detachable and os.isatty(0)))
            _show(process)
    except _Detached:
        say(f"detached; to come back: spacebox shell {box.id} --attach {process.id}")
        return 0
    except BaseException:
        with suppress(SpaceboxError):
            box.revoke_session(process.id)
        raise
    return process.wait().exit_code


def _show(process: Process) -> None:
    while True:
        with suppress(OutputLostError):  # A long-lived terminal has dropped its oldest output.
            for output in process:
                write_all(1, output.data)
            return


def _pass_keys(process: Process, *, detachable: bool) -> None:
    """Forward keys. As in ssh, `~.` at the start of a line detaches, and `~~` sends one tilde."""
    at_line_start, escaped = True, False
    for chunk in read_stdin():
        keys = bytearray()
        for key in chunk:
            if escaped and key == ord("."):
                process.write(bytes(keys))
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                return
            if escaped and key != ord("~"):
                keys += b"~"
            escaped = detachable and at_line_start and not escaped and key == ord("~")
            if not escaped:
                keys.append(key)
            at_line_start = key in b"\r\n"
        with suppress(SpaceboxError):  # The server may be back for the next key.
            process.write(bytes(keys))
    process.write(_END_OF_INPUT)


@contextmanager
def _raw_mode() -> Iterator[None]:
    import termios
    import tty

    if not os.isatty(0):
        yield
        return
    previous = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has been hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, previous)


@contextmanager
def _handling_signals(process: Process) -> Iterator[None]:
    resizing = threading.Lock()

    def resize() -> None:
        with resizing:  # An older size must not arrive after a newer one.
            process.resize(*size())

    def handle(number: int, _: FrameType | None) -> None:
        if number != signal.SIGWINCH:
            raise _Detached if number == signal.SIGUSR1 else SystemExit(128 + number)
        in_background(resize)

    numbers = (signal.SIGWINCH, signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM)
    previous = {number: signal.signal(number, handle) for number in numbers}
    in_background(resize)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
