"""Serves one ASGI request from a guest's port."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from spacebox.api.proxy import http, websocket
from spacebox.api.proxy.request import ProxiedRequest
from spacebox.control.accounts.revocations import Revocations
from spacebox.control.network.ports import PortAccess
from spacebox.model.errors import SpaceboxError

_TRY_AGAIN = 1012


async def serve(
    authorize: Callable[[], Awaitable[tuple[PortAccess, ProxiedRequest] | Response]],
    error_response: Callable[[SpaceboxError], Response],
    revocations: Revocations,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    is_http, answered = scope["type"] == "http", False

    async def relay_send(message: Message) -> None:
        nonlocal answered
        answered = True
        await send(message)

    try:
        async with revocations.enforced():
            if not isinstance(outcome := await authorize(), Response):
                access, request = outcome
                relay = http.relay if is_http else websocket.relay
                with suppress(OSError):  # The client has gone.
                    await access.connect(lambda to: relay(to, request, scope, receive, relay_send))
                return
    except SpaceboxError as error:
        outcome = error_response(error)
    if is_http and not answered:  # Otherwise it is cut, which no client takes for success.
        await outcome(scope, receive, send)
    elif not answered:
        await WebSocket(scope, receive, send).send_denial_response(outcome)
    elif not is_http:
        with suppress(OSError, RuntimeError):
            await send({"type": "websocket.close", "code": _TRY_AGAIN})
