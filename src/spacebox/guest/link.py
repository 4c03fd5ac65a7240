"""The agent's end of the byte stream to the host: a virtio serial port, or vsock."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable

from . import wire
from .loop import Loop
from .requests import Header, RefusalError, Request

# A port that nobody is connected to reports a hang-up for ever, so only changes may wake us.
_EDGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_PAGE = 4096


class Link:
    def __init__(
        self, loop: Loop, on_request: Callable[[Request], None], on_epoch: Callable[[], None]
    ) -> None:
        self.connected = False
        self._loop = loop
        self._on_request = on_request
        self._on_epoch = on_epoch
        self._fd: int | None = None
        self._epoch = 0
        self._decoder = wire.Decoder(padded=True)
        self._unsent: deque[memoryview] = deque()
        # The serial driver gives a page at a time; with a vector, one call takes many.
        self._inbox = memoryview(bytearray(32 * _PAGE))
        self._pages = [self._inbox[at : at + _PAGE] for at in range(0, len(self._inbox), _PAGE)]

    def open(self, transport: str) -> None:
        """`transport` is "serial" or "vsock:PORT"."""
        kind, _, port = transport.partition(":")
        if kind == "vsock":
            listener = socket.socket(socket.AF_VSOCK)
            listener.bind((socket.VMADDR_CID_ANY, int(port)))
            listener.listen()
            self._loop.watch(listener.fileno(), select.EPOLLIN, lambda: self._accept(listener))
        else:
            # The host announces the port some time after the driver loads.
            while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
                time.sleep(0.005)
            self._use(os.open(f"/dev/{ports[0]}", os.O_RDWR))

    def _accept(self, listener: socket.socket) -> None:
        connection, (peer, _) = listener.accept()
        with connection:
            if peer == socket.VMADDR_CID_HOST:
                self._use(connection.detach())

    def _use(self, fd: int) -> None:
        if self._fd is not None:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
        self._fd = fd
        self._epoch += 1
        self._decoder.clear()
        self._unsent.clear()
        os.set_blocking(fd, False)
        self._loop.watch(fd, _EDGES, self._pump)

    def _pump(self) -> None:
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
        assert self._fd is not None
        try:
            size = os.readv(self._fd, pages)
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
                refusal = RefusalError("invalid_request", f"the answer is too large: {error}")
                self._send(wire.encode(request_id, refusal.header))

        self._on_request(Request(frame.header, frame.data, respond))

    def _send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        self._flush()

    def _flush(self) -> None:
        assert self._fd is not None
        while self._unsent:
            try:
                sent = os.write(self._fd, self._unsent[0])
            except OSError:  # Full or disconnected. An edge or a hello comes next.
                return
            rest = self._unsent.popleft()[sent:]
            if rest:
                self._unsent.appendleft(rest)
