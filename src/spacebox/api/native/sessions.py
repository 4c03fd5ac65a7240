"""The data plane's event stream. It takes a session token, never an API key."""

import re

from fastapi import APIRouter, Response
from starlette.requests import HTTPConnection

from spacebox.api.native.context import Context
from spacebox.api.native.edge import bearer
from spacebox.api.native.events import event_stream
from spacebox.api.native.streaming import EVENT_STREAM
from spacebox.model.errors import InvalidRequestError, UnauthorizedError

router = APIRouter(prefix="/v1/sessions/{session_id}", tags=["sessions"])

TOKEN = re.compile(r"dpt_[0-9a-f]{64}")


def refuse_token_in_url(connection: HTTPConnection) -> None:
    for name in ("token", "access_token", "data_plane_token"):
        if name in connection.query_params:
            raise InvalidRequestError(
                "a token must not travel in a URL, which is logged", field=name
            )


def check_token(token: str | None) -> str:
    if not token:
        raise UnauthorizedError("send the session's token as Authorization: Bearer <token>")
    if not TOKEN.fullmatch(token):
        raise InvalidRequestError("a session token is dpt_ and 64 hex digits", field="token")
    return token


@router.get("/events", operation_id="streamSessionEvents", responses=EVENT_STREAM)
async def stream_session_events(session_id: str, call: Context) -> Response:
    """Starts the process at the first attach. `Last-Event-ID` resumes a broken stream."""
    refuse_token_in_url(call.request)
    token = check_token(bearer(call.request.headers))
    handle = await call.services.commands.by_token(session_id, token)
    attachment = await call.services.commands.attach(handle, writable=False)
    return await event_stream(call, attachment)
