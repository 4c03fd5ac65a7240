"""The pool of upstream connections for one guest connection. Pools are never shared."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from spacebox.gateway.http.http1 import ServerHttp1
from spacebox.gateway.http.http2 import Http2, Http2Stream
from spacebox.gateway.policy.decisions import Peer, Target
from spacebox.gateway.transport.dialer import Approve, Dialer
from spacebox.gateway.transport.socks import SocksDialer
from spacebox.gateway.transport.streams import TlsStream

_MAX_IDLE = 4


@dataclass(frozen=True)
class Lease:
    channel: ServerHttp1 | Http2Stream
    peers: Sequence[Peer | None]
    # The server may close a reused connection just as we send.
    reused: bool


class Upstream:
    def __init__(self, tasks: asyncio.TaskGroup, *, secure: bool, h2: bool) -> None:
        """`secure` and `h2` mirror the guest's side. The server may still choose HTTP/1.1."""
        self._tasks = tasks
        self._secure = secure
        self._h2 = h2
        self._idle: list[Lease] = []
        self._multiplexed: dict[Http2, Sequence[Peer | None]] = {}
        self._dial_lock = asyncio.Lock()

    async def lease(self, dialer: Dialer | SocksDialer, target: Target, approve: Approve) -> Lease:
        """Get a channel. Send the request before awaiting anything else, and `release` it after."""
        if self._h2:
            async with self._dial_lock:  # So that the first streams share one connection.
                if self._h2:
                    return self._reuse() or await self._dial(dialer, target, approve)
        return self._reuse() or await self._dial(dialer, target, approve)

    def release(self, lease: Lease) -> None:
        channel = lease.channel
        if isinstance(channel, Http2Stream):
            channel.close()
        elif not channel.start_next():
            channel.stream.tcp.abort()
        elif len(self._idle) < _MAX_IDLE:
            self._idle.append(Lease(channel, lease.peers, reused=True))
        else:
            channel.stream.tcp.close()
        for connection in self._multiplexed:
            if connection.finished or (
                len(self._multiplexed) > _MAX_IDLE and not connection.streams
            ):
                connection.stream.tcp.close()

    def close(self) -> None:
        channels = [lease.channel for lease in self._idle if isinstance(lease.channel, ServerHttp1)]
        for stream in [c.stream for c in channels] + [c.stream for c in self._multiplexed]:
            stream.tcp.close()

    def _reuse(self) -> Lease | None:
        for connection, peers in self._multiplexed.items():
            if connection.has_capacity:
                return Lease(Http2Stream(connection), peers, reused=True)
        while self._idle:
            lease = self._idle.pop()
            assert isinstance(lease.channel, ServerHttp1)
            if lease.channel.idle:
                return lease
            lease.channel.stream.tcp.close()
        return None

    async def _dial(self, dialer: Dialer | SocksDialer, target: Target, approve: Approve) -> Lease:
        opened = await dialer.dial(target, approve, plain_http=not (self._secure or self._h2))
        stream = opened.stream
        if self._secure:
            stream = await dialer.secure(stream, target, h2=self._h2)
        if isinstance(stream, TlsStream) and self._secure:
            self._h2 = stream.protocol == "h2"
        if not self._h2:
            return Lease(ServerHttp1(stream, to_proxy=opened.to_proxy), opened.peers, reused=False)
        connection = Http2(stream, b"https" if self._secure else b"http")
        self._multiplexed[connection] = opened.peers
        self._tasks.create_task(self._serve(connection))
        return Lease(Http2Stream(connection), opened.peers, reused=False)

    async def _serve(self, connection: Http2) -> None:
        try:
            with suppress(OSError):  # Each of its streams raises the error itself.
                await connection.run()
        finally:
            del self._multiplexed[connection]
            connection.stream.tcp.close()
