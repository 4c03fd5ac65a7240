"""uvicorn, set up for long streams and for clients that misbehave."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spacebox.api.common.middleware import MAX_BODY_BYTES
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError
from spacebox.model.network import hostnames
from spacebox.server.tls import Identity
from spacebox.util.http1 import MAX_HEAD_BYTES

HEAD_SECONDS = 75
# A client that takes no byte for this long is cut off, whether it stalled or vanished.
DEAD_CLIENT_SECONDS = 300


class _BoundedHead(HttpToolsProtocol):
    """httptools puts no limit on the size of a request's head, nor on the time that it takes."""

    _head_bytes: int | None = 0  # None while a body is being read.
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            room = MAX_HEAD_BYTES - self._head_bytes
            allowed, data = data[:room], data[room:]
            self._head_bytes += len(allowed)
            super().data_received(allowed)
        if self.transport.is_closing():
            return
        if self._head_bytes == MAX_HEAD_BYTES:
            self.send_400_response(f"the request's head is larger than {MAX_HEAD_BYTES} bytes")
        elif data:
            super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_expecting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def _expect_head(self) -> None:
        if self._head_deadline is None:
            self._head_deadline = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
            self._head_deadline = None


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: Identity | None) -> None:
        config = uvicorn.Config(
            app,
            http=_BoundedHead,
            ws="websockets-sansio",
            ws_max_size=MAX_BODY_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A pong can wait behind input that the command has yet to read.
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=HEAD_SECONDS,
            timeout_graceful_shutdown=1,  # Streams never end by themselves; clients resume them.
        )
        config.load()
        config.ssl = tls.context if tls else None
        super().__init__(config)

    def stop(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again, before the node has let go of its VMs.


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.address[0] else socket.AF_INET
    try:
        listener = socket.create_server(settings.address, family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise HostError(f"can't listen on {settings.listen}: {cause}; try --listen") from error
    # Connections inherit these. With little unsent data queued, we see a slow reader's progress.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 * 1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_CLIENT_SECONDS * 1000)
    return listener


def url_of(listener: socket.socket, tls: Identity | None) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if tls else 'http'}://{hostnames.join_authority(host, port)}"
