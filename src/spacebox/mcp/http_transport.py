"""Serves MCP over streamable HTTP, checking a bearer token, the Host and the Origin."""

import hmac
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import hostnames
from spacebox.util.terminal import say

_TOKEN_VARIABLE = "SPACE_MCP_TOKEN"
_MAX_REQUEST_BYTES = 16 * 1024 * 1024
_LOCAL_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HOST = r"[\w.-]+|\[[0-9A-Fa-f:.]+\]"


class Endpoint:
    def __init__(self, address: str, other_names: list[str]) -> None:
        try:
            host, port = hostnames.split_endpoint(address)
        except ValueError:
            raise InvalidRequestError("--http takes HOST:PORT, such as 127.0.0.1:8765") from None
        if not all(re.fullmatch(_HOST, name) for name in other_names):
            raise InvalidRequestError("--http-name takes a host, with no scheme or port")
        self._given_token = os.environ.get(_TOKEN_VARIABLE, "").strip()
        if self._given_token and not re.fullmatch(r"[!-~]{16,1024}", self._given_token):
            raise InvalidRequestError(
                f"{_TOKEN_VARIABLE} must be 16 to 1,024 printable ASCII characters, with no space"
            )
        self._host = hostnames.join_authority(host, None)
        self._names = [self._host, *_LOCAL_NAMES, *other_names]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family)

    async def serve(self, server: MCPServer) -> None:
        hosts = [name + port for name in self._names for port in ("", ":*")]
        origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
        app = server.streamable_http_app(
            max_request_body_size=_MAX_REQUEST_BYTES,
            transport_security=TransportSecuritySettings(
                enable_dns_rebinding_protection=True, allowed_hosts=hosts, allowed_origins=origins
            ),
        )
        token = self._given_token or secrets.token_urlsafe(32)
        say(f"serving MCP at http://{self._host}:{self._listener.getsockname()[1]}/mcp")
        if not self._given_token:
            say(f"clients must send Authorization: Bearer {token}")
        if not hostnames.is_loopback(self._listener.getsockname()[0]):
            say("this is plain HTTP, so put TLS in front of it, and give its name in --http-name")
        config = uvicorn.Config(
            _require_token(token, app), log_config=None, access_log=False, ws="none", lifespan="on"
        )
        await _Server(config).serve([self._listener])


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to us: uvicorn would wait for open streams before we could clean up."""
        yield


def _require_token(token: str, app: ASGIApp) -> ASGIApp:
    # The MCP SDK's own check announces OAuth, which sends clients looking for an issuer.
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, sent = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(sent, token.encode()):
                message = "send this server's token, as Authorization: Bearer TOKEN\n"
                response = PlainTextResponse(message, 401, {"www-authenticate": "Bearer"})
                return await response(scope, receive, send)
        return await app(scope, receive, send)

    return guarded
