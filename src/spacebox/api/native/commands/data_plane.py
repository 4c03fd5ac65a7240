"""The data plane's event stream. It takes a session token, never an API key."""

from fastapi import APIRouter, Response

from spacebox.api.common.context import Context
from spacebox.api.common.streaming import EVENT_STREAM
from spacebox.api.native.commands.events import session_stream
from spacebox.api.native.commands.tokens import handshake_token, session_for

router = APIRouter(prefix="/v1/sessions/{session_id}", tags=["sessions"])


@router.get("/events", operation_id="streamSessionEvents", responses=EVENT_STREAM)
async def stream_session_events(session_id: str, call: Context) -> Response:
    """Starts the process at the first attach. `Last-Event-ID` resumes a broken stream."""
    handle = await session_for(call.services, session_id, handshake_token(call.request))
    return await session_stream(call, handle)
