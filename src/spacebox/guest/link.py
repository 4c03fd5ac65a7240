"""The agent's end of the byte stream to the host: reads requests, and sends their replies."""

import os
import select
from collections import deque
from collections.abc import Callable

from . import wire
from .loop import Loop
from .requests import Header, Request, RequestError

# Edge-triggered, because a stream with no peer may report a hang-up for ever.
_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_PAGE = 4096
_NO_FD = -1


class HostLink:
    def __init__(
        self, loop: Loop, on_request: Callable[[Request], None], on_epoch: Callable[[], None]
    ) -> None:
        self.connected = False
        self._loop = loop
        self._on_request = on_request
        self._on_epoch = on_epoch
        self._read_fd = self._write_fd = _NO_FD
        self._epoch = 0
        self._decoder = wire.Decoder(padded=True)
        self._unsent: deque[memoryview] = deque()
        # A driver may fill only one page of each buffer, so give it many buffers at once.
        self._inbox = memoryview(bytearray(32 * _PAGE))
        self._pages = [self._inbox[at : at + _PAGE] for at in range(0, len(self._inbox), _PAGE)]

    def connect(self, read_fd: int, write_fd: int) -> None:
        """Use a new stream, and close the previous one."""
        for fd in {self._read_fd, self._write_fd} - {_NO_FD}:
            self._loop.unwatch(fd)
            os.close(fd)
        self._read_fd, self._write_fd = read_fd, write_fd
        self._epoch += 1
        self._decoder.clear()
        self._unsent.clear()
        for fd in {read_fd, write_fd}:
            os.set_blocking(fd, False)
            self._loop.watch(fd, _EVENTS, self._on_ready)

    def _on_ready(self) -> None:
        self._flush()
        size = 0
        while size := self._read(self._pages if size >= _PAGE else self._pages[:1]):
            self._decoder.feed(self._inbox[:size])
            try:
                while frame := self._decoder.next_frame():
                    self._receive(frame)
            except wire.WireError:
                self._decoder.clear()

    def _read(self, pages: list[memoryview]) -> int:
        try:
            size = os.readv(self._read_fd, pages)
        except BlockingIOError:
            return 0
        except OSError:
            size = 0
        self.connected = size > 0
        return size

    def _receive(self, frame: wire.Frame) -> None:
        if frame.header.get("op") == "hello":
            self._epoch += 1
            self._unsent.clear()
            self._on_epoch()
            marker = wire.resync_marker(frame.header["nonce"])
            self._send(marker + wire.encode(frame.id, {"protocol": wire.PROTOCOL}))
            return
        epoch, request_id = self._epoch, frame.id

        def respond(header: Header, data: bytes) -> None:
            if epoch != self._epoch:
                return
            try:
                self._send(wire.encode(request_id, header, data))
            except wire.WireError as error:
                too_large = RequestError("invalid_request", f"the answer is too large: {error}")
                self._send(wire.encode(request_id, too_large.header))

        self._on_request(Request(frame.header, frame.data, respond))

    def _send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        self._flush()

    def _flush(self) -> None:
        while self._unsent:
            try:
                sent = os.write(self._write_fd, self._unsent[0])
            except OSError:  # Full or disconnected. An epoll event or a hello will follow.
                return
            rest = self._unsent.popleft()[sent:]
            if rest:
                self._unsent.appendleft(rest)
