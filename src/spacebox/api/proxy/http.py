"""One HTTP exchange with a guest, streamed both ways."""

import asyncio
import itertools
from contextlib import suppress

import h11
from starlette.types import Receive, Scope, Send

from spacebox.api.proxy.request import ProxiedRequest
from spacebox.model.errors import InvalidRequestError, UpstreamError
from spacebox.model.node import Tunnel
from spacebox.util.http1 import BoundedConnection, values, without
from spacebox.util.tasks import first_completed

# One read can hold a hundred thousand tiny chunks, and other requests must not wait for them all.
_EVENTS_PER_TURN = 64


async def relay(
    tunnel: Tunnel, request: ProxiedRequest, scope: Scope, receive: Receive, send: Send
) -> None:
    guest = BoundedConnection(h11.CLIENT)
    headers = [*request.request_headers, (b"connection", b"close")]
    if values(scope["headers"], b"transfer-encoding"):
        headers.append((b"transfer-encoding", b"chunked"))
    try:
        head = guest.send(
            h11.Request(method=scope["method"], target=request.target, headers=headers)
        )
    except h11.LocalProtocolError as error:
        raise InvalidRequestError(f"the request can't be passed on: {error}") from None

    async def upload() -> None:
        unsent, more = head, True
        with suppress(UpstreamError):  # It may answer without reading all that we have for it.
            while more:
                if (message := await receive())["type"] == "http.disconnect":
                    return
                if body := message.get("body"):
                    unsent += guest.send(h11.Data(body))
                if not (more := message.get("more_body", False)):
                    unsent += guest.send(h11.EndOfMessage())
                await tunnel.write(unsent)
                unsent = b""
        while (await receive())["type"] != "http.disconnect":
            pass

    await first_completed(_download(tunnel, guest, request, send), upload())


async def _download(
    tunnel: Tunnel, guest: h11.Connection, request: ProxiedRequest, send: Send
) -> None:
    for count in itertools.count(1):
        if count % _EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        try:
            event = guest.next_event()
        except h11.RemoteProtocolError:
            raise UpstreamError("the sandbox's server gave no proper HTTP response") from None
        if event is h11.NEED_DATA:
            guest.receive_data(await tunnel.read())
        elif isinstance(event, h11.Response) and event.status_code < 600:
            headers = request.response_headers(event.headers)
            if event.status_code in (204, 304) or values(list(event.headers), b"transfer-encoding"):
                headers = without(headers, b"content-length")
            start = {"status": event.status_code, "headers": headers}
            await send({"type": "http.response.start", **start})
        elif isinstance(event, h11.Data):
            await send({"type": "http.response.body", "body": event.data, "more_body": True})
        elif isinstance(event, h11.EndOfMessage):
            await send({"type": "http.response.body"})
            return
        elif not isinstance(event, h11.InformationalResponse):
            raise UpstreamError("the sandbox's server gave no proper HTTP response")
