"""Routes for a sandbox's ports, and the proxy of a port session."""

import re
from datetime import datetime
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Path
from pydantic import BaseModel
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from spacebox.api.common import errors, fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.native.commands.tokens import handshake_token, session_for
from spacebox.api.proxy.asgi import serve
from spacebox.api.proxy.previews import preview_url
from spacebox.api.proxy.request import ProxiedRequest
from spacebox.control.network.ports import PortAccess
from spacebox.control.services import Services
from spacebox.model import records
from spacebox.model.errors import NotFoundError
from spacebox.model.sandbox.spec import Port, PortProtocol
from spacebox.util.http1 import Headers, without

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/ports", tags=["ports"])

PROXY_PATHS = ("/v1/sessions/{session_id}/proxy", "/v1/sessions/{session_id}/proxy/{path:path}")
_BELOW_PROXY = re.compile(rb"(?:/api)?/v1/sessions/[^/]+/proxy(/.*)?")
# With these, a guest could change what a browser does with the API's origin.
_ORIGIN_WIDE = (
    *(b"set-cookie", b"clear-site-data", b"service-worker-allowed", b"strict-transport-security"),
    *(b"alt-svc", b"nel", b"report-to", b"x-request-id", b"x-content-type-options"),
)

PortNumber = Annotated[int, Path(ge=1, le=65535)]


class ClosePort(fields.Body):
    protocol: PortProtocol = "tcp"


class OpenPort(ClosePort):
    visibility: Literal["private", "public"] = "private"


class Exposure(BaseModel):
    port: int
    protocol: PortProtocol
    visibility: Literal["private", "public"]
    desired_state: Literal["open", "closed"]
    apply_state: Literal["applied"] = "applied"
    last_error: None = None
    last_bridge_status: None = None
    last_applied_bridge_generation: None = None
    last_observed_at: None = None
    preview_url: str | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, sandbox: records.Sandbox, exposure: records.Exposure, call: Call) -> Self:
        key_id, api_port = call.caller.key_id, call.request.url.port
        url = preview_url(call.services, sandbox, exposure, key_id, api_port)
        return cls(
            port=exposure.port,
            protocol=exposure.protocol,
            visibility="public" if exposure.public else "private",
            desired_state="open" if exposure.open else "closed",
            preview_url=url if exposure.open else None,
            created_at=to_time(exposure.created_at),
            updated_at=to_time(exposure.updated_at),
        )


class OneExposure(BaseModel):
    exposure: Exposure


class Exposures(BaseModel):
    exposures: list[Exposure]


@router.get("", operation_id="listPorts")
async def list_ports(sandbox_id: str, call: Context) -> Exposures:
    found = await call.services.ports.all(call.organization_id, sandbox_id)
    sandbox = await call.services.sandboxes.get(call.organization_id, sandbox_id)
    return Exposures(exposures=[Exposure.of(sandbox, each, call) for each in found])


@router.post("/{port}/open", operation_id="openPort")
async def open_port(
    sandbox_id: str, port: PortNumber, call: Context, body: OpenPort | None = None
) -> OneExposure:
    """A private port's `preview_url` holds a pass, good for an hour while this key is valid."""
    body = body or OpenPort()
    exposure = await call.services.ports.open(
        call.organization_id,
        sandbox_id,
        Port(port, body.protocol),
        public=body.visibility == "public",
    )
    return await _one(exposure, call)


@router.post("/{port}/close", operation_id="closePort")
async def close_port(
    sandbox_id: str, port: PortNumber, call: Context, body: ClosePort | None = None
) -> OneExposure:
    exposure = await call.services.ports.close(call.organization_id, sandbox_id, port)
    return await _one(exposure, call)


async def _one(exposure: records.Exposure, call: Call) -> OneExposure:
    sandbox = await call.services.sandboxes.get(call.organization_id, exposure.sandbox_id)
    return OneExposure(exposure=Exposure.of(sandbox, exposure, call))


class SessionProxy:
    """An ASGI application, since it takes any method, and WebSockets too."""

    def __init__(self, services: Services) -> None:
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = partial(errors.response_for, scope=scope)
        authorize = partial(self._authorize, HTTPConnection(scope))
        await serve(authorize, error_response, self._services.revocations, scope, receive, send)

    async def _authorize(self, connection: HTTPConnection) -> tuple[PortAccess, ProxiedRequest]:
        scope = connection.scope
        if (below := _BELOW_PROXY.fullmatch(scope["raw_path"])) is None:
            raise NotFoundError("there is no such route", resource="route")
        # The query is the guest's own, so a `token` in it is refused only if it is one of ours.
        token = handshake_token(connection, query_is_forwarded=True)
        handle = await session_for(self._services, connection.path_params["session_id"], token)
        access = await self._services.ports.by_session(handle, "http")
        target = (below[1] or b"/") + (b"?" + scope["query_string"]).rstrip(b"?")
        headers = without(scope["headers"], b"host", b"cookie")
        host = (b"host", b"localhost:%d" % access.exposure.port)
        return access, ProxiedRequest(target, [host, *headers], _filter_response)


def _filter_response(headers: Headers) -> Headers:
    return without(headers, *_ORIGIN_WIDE)
