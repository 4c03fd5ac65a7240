"""Session tokens: where one may travel, and what it opens."""

import re

from starlette.requests import HTTPConnection
from structlog.contextvars import bind_contextvars

from spacebox.api.common.middleware import bearer, set_actor
from spacebox.control.services import Services
from spacebox.control.sessions import Handle
from spacebox.model.errors import InvalidRequestError, UnauthorizedError
from spacebox.model.records import check_session_id

TOKEN = re.compile(r"dpt_[0-9a-f]{64}")


def subprotocol_token(connection: HTTPConnection) -> str | None:
    return next(filter(TOKEN.fullmatch, connection.scope.get("subprotocols", ())), None)


def handshake_token(connection: HTTPConnection, *, query_is_forwarded: bool = False) -> str | None:
    for name, value in connection.query_params.multi_items():
        named = name in ("token", "access_token", "data_plane_token")
        if TOKEN.search(value) or (named and not query_is_forwarded):
            message = "a token must not travel in a URL, which is logged"
            raise InvalidRequestError(message, field=name if named else "query")
    return subprotocol_token(connection) or bearer(connection.headers)


async def session_for(services: Services, session_id: str, token: str | None) -> Handle:
    check_session_id(session_id, "session_id")
    if not token:
        raise UnauthorizedError("send the session's token as Authorization: Bearer <token>")
    if not TOKEN.fullmatch(token):
        raise InvalidRequestError("a session token is dpt_ and 64 hex digits", field="token")
    handle = await services.sessions.by_token(session_id, token)
    set_actor("session_token")
    bind_contextvars(organization_id=handle.sandbox.organization_id, sandbox_id=handle.sandbox.id)
    await services.rate_limiter.count_without_key(handle.sandbox.organization_id)
    return handle
