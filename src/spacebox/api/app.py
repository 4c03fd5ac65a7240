"""All that is served on the one port: previews by their host, and two APIs by their paths."""

from starlette.types import ASGIApp, Receive, Scope, Send

from spacebox.api.e2b import app as e2b
from spacebox.api.native import app as native
from spacebox.api.proxy.previews import Previews
from spacebox.control.services import Services


def create_app(services: Services) -> ASGIApp:
    ours, theirs = native.create_app(services), e2b.create_app(services)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_theirs = scope["type"] == "http" and e2b.serves(scope["path"])
        await (theirs if is_theirs else ours)(scope, receive, send)

    return Previews(choose, services)
