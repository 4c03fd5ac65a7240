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

_IDLE_KEPT = 4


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
        self._dialling = asyncio.Lock()

    async def lease(self, dialler: Dialer | SocksDialer, target: Target, approve: Approve) -> Lease:
        """Get a channel. Send the request before awaiting anything else, and `release` it after."""
        if self._h2:
            async with self._dialling:  # So that the first streams share one connection.
                if self._h2:
                    return self._reuse() or await self._dial(dialler, target, approve)
        return self._reuse() or await self._dial(dialler, target, approve)

    def release(self, lease: Lease) -> None:
        channel = lease.channel
        if isinstance(channel, Http2Stream):
            channel.close()
        elif not channel.start_next():
            channel.stream.wire.abort()
        elif len(self._idle) < _IDLE_KEPT:
            self._idle.append(Lease(channel, lease.peers, reused=True))
        else:
            channel.stream.wire.close()
        for connection in self._multiplexed:
            if connection.spent or (len(self._multiplexed) > _IDLE_KEPT and not connection.streams):
                connection.stream.wire.close()

    def close(self) -> None:
        channels = [lease.channel for lease in self._idle if isinstance(lease.channel, ServerHttp1)]
        for stream in [c.stream for c in channels] + [c.stream for c in self._multiplexed]:
            stream.wire.close()

    def _reuse(self) -> Lease | None:
        for connection, peers in self._multiplexed.items():
            if connection.has_room:
                return Lease(Http2Stream(connection), peers, reused=True)
        while self._idle:
            lease = self._idle.pop()
            assert isinstance(lease.channel, ServerHttp1)
            if lease.channel.idle:
                return lease
            lease.channel.stream.wire.close()
        return None

    async def _dial(self, dialler: Dialer | SocksDialer, target: Target, approve: Approve) -> Lease:
        line = await dialler.dial(target, approve, plain_http=not (self._secure or self._h2))
        stream = line.stream
        if self._secure:
            stream = await dialler.secure(stream, target, h2=self._h2)
        if isinstance(stream, TlsStream) and self._secure:
            self._h2 = stream.protocol == "h2"
        if not self._h2:
            return Lease(ServerHttp1(stream, to_proxy=line.to_proxy), line.peers, reused=False)
        connection = Http2(stream, b"https" if self._secure else b"http")
        self._multiplexed[connection] = line.peers
        self._tasks.create_task(self._serve(connection))
        return Lease(Http2Stream(connection), line.peers, reused=False)

    async def _serve(self, connection: Http2) -> None:
        try:
            with suppress(OSError):  # Each of its streams raises the error itself.
                await connection.run()
        finally:
            del self._multiplexed[connection]
            connection.stream.wire.close()
