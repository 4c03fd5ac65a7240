"""Writes bytes from the host into a pipe, a terminal or a socket."""

import os
import select

from . import wire
from .loop import Loop, Timer
from .requests import Request, RequestError


class InputWriter:
    """Buffers nothing. Each reply says how much was written, and the host resends the rest."""

    def __init__(self, loop: Loop, fd: int | None) -> None:
        self._loop = loop
        self._fd = fd
        self.written = 0
        self._pending: tuple[Request, int, Timer] | None = None

    def write(self, request: Request) -> None:
        self._answer()
        offset = request.args.get("offset")
        start = self.written if offset is None else offset
        if start > self.written:
            message = f"the offset is past the {self.written} bytes written so far"
            raise RequestError("conflict", message, field="offset")
        self._pending = request, start, self._loop.call_later(wire.LONG_POLL_SECONDS, self._answer)
        self._push()

    def close(self) -> None:
        self._answer()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _push(self) -> None:
        assert self._pending
        request, start, _ = self._pending
        try:
            while rest := memoryview(request.data)[self.written - start :]:
                if self._fd is None:
                    raise BrokenPipeError
                self.written += os.write(self._fd, rest)
        except BlockingIOError:
            assert self._fd is not None
            self._loop.watch(self._fd, select.EPOLLOUT, self._push)
        except OSError:
            message = f"the input is closed, after {self.written} bytes"
            self._answer(RequestError("conflict", message, reason="stdin_closed"))
        else:
            self._answer()

    def _answer(self, error: RequestError | None = None) -> None:
        if self._pending is None:
            return
        (request, start, timer), self._pending = self._pending, None
        self._loop.cancel(timer)
        if self._fd is not None:
            self._loop.unwatch(self._fd)
        if error:
            request.fail(error)
        else:
            request.reply({"count": min(self.written - start, len(request.data))})
