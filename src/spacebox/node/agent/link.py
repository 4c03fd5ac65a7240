"""The host's end of the stream to one agent. Nothing that arrives on it is trusted."""

import asyncio
import itertools
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from spacebox.guest import wire
from spacebox.model.errors import InvalidRequestError, RateLimitedError, SpaceboxError
from spacebox.model.node import PASSIVE_READER
from spacebox.util.tasks import first_completed, with_timeout

MAX_REQUESTS = 1024
# Old replies that may precede the resync marker: all that the guest's and the host's buffers hold.
_MAX_STALE_BYTES = 32 * 1024 * 1024
_READ_BYTES = 256 * 1024
_PING_AFTER_SECONDS = wire.LONG_POLL_SECONDS + 1
# A request may take this many times the agent's allowed silence: deleting a large tree is slow.
_SLOW_REQUEST_FACTOR = 10


class AgentFaultError(Exception):
    """The agent broke the protocol or fell silent, so its instance is unusable."""


class AgentLink:
    """One connection. It is served from `start` until `close`, and any task may `send`."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.paused = False
        # The bytes of files, input and output, in both directions.
        self.bytes_carried = 0
        self._uncounted: set[int] = set()
        self._connection = connection
        self._timeout = timeout
        self._decoder = wire.Decoder(padded=False)
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[wire.Frame]] = {}
        self._outbox: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        # A reply to one of these would free its slot while its bytes still wait in the outbox.
        self._unsent: set[int] = set()
        self._busy = asyncio.Event()
        self._closed: SpaceboxError | None = None
        self._faults: asyncio.Queue[str] = asyncio.Queue()
        self._serving: asyncio.Task[None]
        # Seconds that the guest has run while owing us a reply: in all, and when last heard.
        self._clock = self._heard = 0.0
        self._asked: dict[int, float] = {}

    @classmethod
    async def open(
        cls, connect: Callable[[], Awaitable[socket.socket]], timeout: float, *, resync: bool
    ) -> "AgentLink":
        """Say hello. `resync` is for a stream that may hold half a frame. Has no time limit."""
        link = cls(await connect(), timeout)
        try:
            await link._handshake(resync)
        except BaseException:
            link._connection.close()
            raise
        return link

    def send(self, op: str, data: bytes = b"", /, **args: Any) -> asyncio.Future[wire.Frame]:
        """Queue a request whole, so that a cancelled caller never leaves half a frame."""
        if self._closed:
            raise self._closed
        if len(self._pending) >= MAX_REQUESTS and not op.endswith(("ping", "close", "freeze")):
            raise RateLimitedError(f"{MAX_REQUESTS} requests to this sandbox are already waiting")
        request_id = next(self._ids) % 2**32
        try:
            frame = wire.encode(request_id, {"op": op, **args}, data)
        except wire.WireError as error:
            raise InvalidRequestError(str(error)) from error
        self._outbox.put_nowait((request_id, frame))
        self._unsent.add(request_id)
        self.bytes_carried += len(data)
        if args.get("reader", "").startswith(PASSIVE_READER):
            self._uncounted.add(request_id)
        reply = self._pending[request_id] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(asyncio.Future.exception)  # Its caller may have gone.
        self._asked[request_id] = self._clock
        self._busy.set()
        return reply

    def seal(self, why: SpaceboxError) -> None:
        """Send what is queued, but make every later request raise `why`."""
        self._closed = why

    def fail(self, problem: str) -> None:
        """Fail the link because a well-framed reply was invalid."""
        self._faults.put_nowait(problem)

    def start(self) -> None:
        async def failed() -> None:
            raise AgentFaultError(await self._faults.get())

        async def serve() -> None:
            await first_completed(self._read(), self._write(), self._watch(), failed())

        self._serving = asyncio.create_task(serve())

    async def wait_for_failure(self) -> None:
        """Raises AgentFaultError, or ConnectionError when the instance hangs up."""
        await asyncio.shield(self._serving)

    async def close(self, why: SpaceboxError) -> None:
        """Make every open and later request raise `why`."""
        self._closed = why
        while self._pending:
            self._pending.popitem()[1].set_exception(why)
        self._serving.cancel()
        try:
            await asyncio.gather(self._serving, return_exceptions=True)
        finally:
            self._connection.close()

    async def _handshake(self, resync: bool) -> None:
        nonce = secrets.token_hex(16)
        hello = wire.encode(0, {"op": "hello", "nonce": nonce, "protocol": wire.PROTOCOL})
        padding = bytes(wire.PADDING_BYTES if resync else 0)
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._connection, padding + hello)
        marker, seen, skipped = wire.resync_marker(nonce), b"", 0
        while marker not in seen:
            skipped += len(seen)
            if skipped > _MAX_STALE_BYTES:
                raise AgentFaultError("the agent sent a flood instead of a greeting")
            seen = seen[-len(marker) :] + await self._receive()
        self._decoder.feed(seen.partition(marker)[2])
        while (greeting := self._next_frame()) is None:
            self._decoder.feed(await self._receive())
        if greeting.header.get("protocol") not in range(1, wire.PROTOCOL + 1):
            raise AgentFaultError("the agent is newer than this server")

    async def _receive(self) -> bytes:
        data = await asyncio.get_running_loop().sock_recv(self._connection, _READ_BYTES)
        if not data:
            raise ConnectionResetError("the agent's stream was closed")
        return data

    def _next_frame(self) -> wire.Frame | None:
        try:
            return self._decoder.next_frame()
        except wire.WireError as error:
            raise AgentFaultError(f"the agent sent {error}") from error

    async def _read(self) -> None:
        while True:
            while frame := self._next_frame():
                if frame.id not in self._pending or frame.id in self._unsent:
                    raise AgentFaultError("the agent answered a request that was never made")
                self._heard = self._clock
                self.bytes_carried += 0 if frame.id in self._uncounted else len(frame.data)
                self._uncounted.discard(frame.id)
                del self._asked[frame.id]
                self._pending.pop(frame.id).set_result(frame)
            self._decoder.feed(await self._receive())

    async def _write(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            request_id, frame = await self._outbox.get()
            self._unsent.remove(request_id)
            await loop.sock_sendall(self._connection, frame)

    async def _watch(self) -> None:
        """Enforce the timeouts. It sleeps while no request is open, so idle sandboxes are cheap."""
        tick = min(1.0, self._timeout / 4)
        ping: asyncio.Future[wire.Frame] | None = None
        while True:
            try:
                await with_timeout(self._busy.wait(), self._timeout)
            except TimeoutError:
                # A guest that has powered off may leave its instance running.
                if not self.paused and not self._closed:
                    ping = self.send("ping")
            before = time.monotonic()
            await asyncio.sleep(tick)
            if not self._pending:
                self._busy.clear()
            elif not self.paused:
                # A stall of the server does not count against the guest.
                self._clock += min(time.monotonic() - before, 2 * tick)
                self._check_deadlines()
                silence = self._clock - self._heard
                if silence >= min(_PING_AFTER_SECONDS, self._timeout / 2) and (
                    (ping is None or ping.done()) and not self._closed
                ):
                    ping = self.send("ping")

    def _check_deadlines(self) -> None:
        if self._clock - self._heard > self._timeout:
            raise AgentFaultError(f"the agent did not answer for {self._timeout:g} s")
        limit = self._timeout * _SLOW_REQUEST_FACTOR + wire.LONG_POLL_SECONDS
        if self._clock - next(iter(self._asked.values())) > limit:
            raise AgentFaultError(f"the agent left a request unanswered for {limit:g} s")
