"""The answering side."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
import structlog

from spacebox.model.errors import HostError, OutageError, SpaceboxError
from spacebox.rpc import options
from spacebox.rpc.methods import END, Method, Service, error_reply
from spacebox.rpc.services import VERSION
from spacebox.rpc.tls import Identity

log = structlog.get_logger()

# Finds the object to call, given the call's scope.
Resolve = Callable[[Any], Awaitable[object]]


def always(target: object) -> Resolve:
    async def resolve(_: None) -> object:
        return target

    return resolve


@asynccontextmanager
async def serving(
    our_id: str, address: str, us: Identity, trust: bytes, services: Mapping[Service, Resolve]
) -> AsyncIterator[int]:
    """Yields the port. A caller must show a certificate under the root `trust`."""
    handlers = [
        grpc.method_handlers_generic_handler(
            service.path(our_id),
            {name: _handler(method, resolve) for name, method in service.methods.items()},
        )
        for service, resolve in services.items()
    ]
    server = grpc.aio.server(handlers=handlers, options=[*options.COMMON, ("grpc.so_reuseport", 0)])
    credentials = grpc.ssl_server_credentials([(us.key, us.certificate)], trust, True)
    try:
        port = server.add_secure_port(address, credentials)
    except RuntimeError:
        raise HostError(f"can't listen on {address}; try another cluster_listen") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


def _handler(method: Method, resolve: Resolve) -> "grpc.RpcMethodHandler[Any, Any]":
    if method.streams or method.inflow:
        return grpc.stream_stream_rpc_method_handler(partial(_stream, method, resolve))
    return grpc.unary_unary_rpc_method_handler(partial(_answer, method, resolve))


async def _bind(method: Method, resolve: Resolve, request: bytes) -> Callable[..., Any]:
    if not request.startswith(VERSION):  # An outage, so the work waits for the upgrade to end.
        raise OutageError(
            "the node and the API run different versions of spacebox; upgrade whichever is older"
        )
    scope, arguments = method.request.load(request.removeprefix(VERSION))
    return partial(getattr(await resolve(scope), method.name), **vars(arguments))


async def _answer(method: Method, resolve: Resolve, request: bytes, _: object) -> bytes:
    try:
        return method.reply(await (await _bind(method, resolve, request))())
    except Exception as error:
        return error_reply(_as_spacebox_error(error, method))


async def _stream(method: Method, resolve: Resolve, _: object, context: Any) -> None:
    async def read() -> bytes:
        if not isinstance(message := await context.read(), bytes):
            raise OutageError("the caller went away")  # This must not look like the end of a file.
        return message

    async def inflow() -> AsyncIterator[bytes]:
        while piece := await read():
            yield piece

    try:
        call = await _bind(method, resolve, await read())
        outcome = call(**{method.inflow: inflow()} if method.inflow else {})
        if method.streams:
            async with aclosing(outcome):
                async for value in outcome:
                    await context.write(method.reply(value))
        last = END if method.streams else method.reply(await outcome)
    except grpc.aio.BaseError:
        return
    except Exception as error:
        last = error_reply(_as_spacebox_error(error, method))
    await context.write(last)
    # The caller ends the call. If we did, a write of its own could fail before it read our reply.
    await asyncio.Event().wait()


def _as_spacebox_error(error: Exception, method: Method) -> SpaceboxError:
    if isinstance(error, SpaceboxError):
        return error
    cause = error.strerror if isinstance(error, OSError) else None
    log.error("a call failed", method=method.name, why=cause, exc_info=None if cause else error)
    return SpaceboxError(f"the host failed: {cause or 'its log says why'}")
