"""The route for looking at a command's output without using its sandbox."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Response

from spacebox.api.common.context import Context
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, sse
from spacebox.api.native.commands.events import WireEvent, wire_event
from spacebox.control.commands.tails import Gap
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.commands import Chunk, Exit

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["monitoring"])


@router.get("/processes/{process_id}/tail", operation_id="tailProcess", responses=EVENT_STREAM)
async def tail_process(sandbox_id: str, process_id: str, call: Context) -> Response:
    """This is no access: it neither wakes a sandbox nor keeps it awake, and starts no command.

    It sends about 1 MiB a second at most, and says `skipped` where it jumps ahead to keep up. A
    stream that ends before `process_exited` can be taken up with `Last-Event-ID`.
    """
    sessions = call.services.sessions
    handle = await sessions.by_id(call.organization_id, sandbox_id, process_id, "process")
    items = await call.services.commands.tail(handle, call.last_event_id or 0)

    async def events() -> AsyncGenerator[bytes, None]:
        with suppress(SpaceboxError):  # Asking again says why.
            async with aclosing(items):
                async for item in items:
                    yield sse(*_encode(item))

    return EventStream(events())


def _encode(item: Chunk | Gap | Exit) -> WireEvent:
    match item:
        case Chunk():
            data = base64.b64encode(item.data).decode()
            return wire_event(item.stream, item.seq, data_base64=data)
        case Gap():
            return wire_event("skipped")
        case Exit():
            return wire_event("process_exited", exit_code=item.code, reason=item.reason)
