"""TCP connections from the host to the guest's own ports. They need no network card."""

import errno
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress

from .. import wire
from ..input_writer import InputWriter
from ..loop import Loop, Timer
from ..requests import Request, RequestError

MAX_TUNNELS = 256
_SO_RCVBUFFORCE = 33
# After a read this large, more is likely to follow, so the next read waits for a batch.
_BULK_BYTES = 16 * 1024
_BATCH_BYTES = wire.MAX_DATA // 2
_BATCH_SECONDS = 0.01

Address = tuple[socket.AddressFamily, str]


class Tunnel:
    """One connection. It buffers nothing: the socket is read only while the host is asking."""

    def __init__(self, loop: Loop, addresses: list[Address], request: Request) -> None:
        self._loop = loop
        self._untried = list(addresses)
        self._socket: socket.socket | None = None
        self._writer = InputWriter(loop, None)
        self._waiting: tuple[Request, Timer] | None = None
        self._batching = False
        self._connect(request)

    def read(self, request: Request) -> None:
        on_timeout = self._stop_batching if self._batching else self._answer_read
        seconds = _BATCH_SECONDS if self._batching else wire.LONG_POLL_SECONDS
        self._wait(request, select.EPOLLIN, self._answer_read, on_timeout, seconds)

    def write(self, request: Request) -> None:
        self._writer.write(request)

    def end_writing(self, request: Request) -> None:
        self._writer.close()
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        request.reply()

    def close(self) -> None:
        if request := self._stop_waiting():
            request.fail(_interrupted())
        self._writer.close()
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self, request: Request) -> None:
        while self._untried:
            family, address = self._untried.pop(0)
            with suppress(OSError):
                self._socket = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, wire.MAX_DATA)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._socket.connect_ex((address, request.args["port"])) == errno.EINPROGRESS:
                    self._wait(
                        request, select.EPOLLOUT, self._on_connected, self._on_connect_timeout
                    )
                    return
            self.close()
        message = f"nothing in the sandbox listens on port {request.args['port']}"
        request.fail(RequestError("upstream_error", message, reason="port_closed"))

    def _on_connected(self) -> None:
        request = self._stop_waiting()
        assert request
        assert self._socket
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.close()
            self._connect(request)
        else:
            self._writer = InputWriter(self._loop, os.dup(self._socket.fileno()))
            request.reply()

    def _on_connect_timeout(self) -> None:
        if request := self._stop_waiting():
            message = f"the server on port {request.args['port']} accepts no more connections"
            request.fail(RequestError("upstream_error", message))

    def _answer_read(self) -> None:
        request = self._stop_waiting()
        assert request
        assert self._socket
        try:
            data = self._socket.recv(wire.MAX_DATA)
        except BlockingIOError:
            request.reply({"ended": False})
        except OSError as error:
            request.fail(RequestError("upstream_error", f"the connection broke: {error.strerror}"))
        else:
            request.reply({"ended": not data}, data)
            self._set_batching(len(data) >= _BULK_BYTES)

    def _set_batching(self, batching: bool) -> None:
        """Without batching, the agent's higher CPU weight preempts the sender at every packet."""
        assert self._socket
        if batching != self._batching:
            self._batching = batching
            low_water = _BATCH_BYTES if batching else 1
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)

    def _stop_batching(self) -> None:
        request = self._stop_waiting()
        assert request
        self._set_batching(False)
        self.read(request)

    def _wait(
        self,
        request: Request,
        events: int,
        on_ready: Callable[[], None],
        on_timeout: Callable[[], None],
        seconds: float = wire.LONG_POLL_SECONDS,
    ) -> None:
        if self._socket is None or self._waiting:
            raise _interrupted()
        self._waiting = request, self._loop.call_later(seconds, on_timeout)
        self._loop.watch(self._socket.fileno(), events, on_ready)

    def _stop_waiting(self) -> Request | None:
        if self._waiting is None or self._socket is None:
            return None
        (request, timer), self._waiting = self._waiting, None
        self._loop.cancel(timer)
        self._loop.unwatch(self._socket.fileno())
        return request


class Tunnels:
    def __init__(self, loop: Loop, address: str | None) -> None:
        self._loop = loop
        # The host picks the names, so it can close a tunnel even if it missed the reply.
        self._open: dict[str, Tunnel] = {}
        self._addresses: list[Address] = [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]
        if address:
            self._addresses.append((socket.AF_INET, address))
        # Debian's address for the hostname, which an older disk's /etc/hosts still has.
        self._addresses.append((socket.AF_INET, "127.0.1.1"))

    def handlers(self) -> dict[str, Callable[[Request], None]]:
        return {
            "tunnel": self._connect,
            "tunnel_read": lambda request: self._find(request).read(request),
            "tunnel_write": lambda request: self._find(request).write(request),
            "tunnel_end": lambda request: self._find(request).end_writing(request),
            "tunnel_close": self._close,
        }

    def close_all(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _connect(self, request: Request) -> None:
        if len(self._open) >= MAX_TUNNELS:
            raise RequestError("rate_limited", f"{MAX_TUNNELS} connections are already open")
        self._open[request.args["name"]] = Tunnel(self._loop, self._addresses, request)

    def _find(self, request: Request) -> Tunnel:
        if tunnel := self._open.get(request.args["name"]):
            return tunnel
        raise _interrupted()

    def _close(self, request: Request) -> None:
        if tunnel := self._open.pop(request.args["name"], None):
            tunnel.close()
        request.reply()


def _interrupted() -> RequestError:
    return RequestError("service_unavailable", "the connection was interrupted")
