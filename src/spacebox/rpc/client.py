"""The calling side."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any

import grpc

from spacebox.model.errors import InvalidRequestError, OutageError
from spacebox.rpc import options
from spacebox.rpc.methods import END, Method, Service
from spacebox.rpc.services import VERSION
from spacebox.rpc.tls import PEER_NAME, Identity

_OPTIONS = [
    *options.COMMON,
    ("grpc.ssl_target_name_override", PEER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long a connection may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
]


class Peer:
    """One connection, which is made when it is needed, and again if it breaks."""

    def __init__(self, peer_id: str, name: str, address: str, us: Identity, trust: bytes) -> None:
        self.id, self.name, self.address = peer_id, name, address
        credentials = grpc.ssl_channel_credentials(trust, us.key, us.certificate)
        self._connect = partial(grpc.aio.secure_channel, f"dns:///{address}", credentials, _OPTIONS)
        self._channel: Any = self._connect()

    async def reconnect(self) -> None:
        old, self._channel = self._channel, self._connect()
        await old.close()

    def stub(self, service: Service, scope: Any = None) -> Any:
        """Return an object that has the methods of the service's protocol."""
        return _Stub(self, service, scope)

    async def close(self) -> None:
        await self._channel.close()

    def call(self, service: Service, method: Method, scope: Any, /, *args: Any, **kw: Any) -> Any:
        bound = method.signature.bind(None, *args, **kw)
        bound.apply_defaults()
        del bound.arguments["self"]
        inflow = bound.arguments.pop(method.inflow) if method.inflow else None
        try:
            request = VERSION + method.request.dump(scope, method.arguments(**bound.arguments))
        except ValueError as error:
            raise InvalidRequestError("the request holds text that is not Unicode") from error
        path = f"/{service.path(self.id)}/{method.name}"
        if method.streams:
            return self._stream(path, method, request, inflow)
        if inflow is not None:
            return _only(self._stream(path, method, request, inflow))
        return self._ask(path, method, request)

    async def _ask(self, path: str, method: Method, request: bytes) -> Any:
        with self._outages():
            return method.outcome(await self._channel.unary_unary(path)(request))

    async def _stream(
        self, path: str, method: Method, request: bytes, inflow: AsyncIterable[bytes] | None
    ) -> AsyncGenerator[Any, None]:
        call: Any = self._channel.stream_stream(path)()
        sending = asyncio.create_task(_send(call, request, inflow))
        try:
            while True:
                with self._outages(sending):
                    reply = await call.read()
                if reply is grpc.aio.EOF:
                    raise _failure_of(sending) or OutageError(f"{self.name} ended a stream early")
                if reply == END:
                    return
                yield method.outcome(reply)
        finally:
            call.cancel()
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    @contextmanager
    def _outages(self, sending: asyncio.Task[None] | None = None) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise InvalidRequestError(f"it is too large to send to {self.name}") from None
            why = (error.details() or error.code().name).rpartition("last error: ")[2]
            raise OutageError(f"{self.name} does not answer", cause=why) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # gRPC also raises these when the call or its channel was closed.
            problem = _failure_of(sending) if sending else None
            raise problem or OutageError(f"the connection to {self.name} was closed") from None


class _Stub:
    def __init__(self, peer: Peer, service: Service, scope: Any) -> None:
        self._peer, self._service, self._scope = peer, service, scope

    def __getattr__(self, name: str) -> Any:
        return partial(self._peer.call, self._service, self._service.methods[name], self._scope)


async def _send(call: Any, request: bytes, inflow: AsyncIterable[bytes] | None) -> None:
    """Send a streaming request. If the call fails, its reader says why."""
    try:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(request)
            if inflow is not None:
                async for piece in inflow:
                    if piece:
                        await call.write(piece)
                await call.write(b"")
    except Exception:
        call.cancel()
        raise


def _failure_of(task: asyncio.Task[None]) -> BaseException | None:
    return task.exception() if task.done() and not task.cancelled() else None


async def _only(replies: AsyncGenerator[Any, None]) -> Any:
    async with aclosing(replies):
        return await anext(replies)
