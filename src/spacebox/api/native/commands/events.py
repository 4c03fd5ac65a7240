"""A session's events as JSON, for SSE and the WebSocket alike."""

import base64
import itertools
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import Response

from spacebox.api.common.context import Call
from spacebox.api.common.errors import data_plane_body
from spacebox.api.common.streaming import EVENT_HEADERS, EventStream, sse
from spacebox.control.commands.streams import Attachment, Event, Exited, OutputEvent, Resync
from spacebox.control.services import Services
from spacebox.control.sessions import Handle
from spacebox.model.errors import SessionEndedError, SpaceboxError


class WireEvent(NamedTuple):
    type: str
    json: str
    id: int | None = None


def wire_event(kind: str, event_id: int | None = None, /, **fields: Any) -> WireEvent:
    return WireEvent(kind, json.dumps({"type": kind, **fields}), event_id)


def attached(session_id: str, node_id: str) -> WireEvent:
    return wire_event(
        "attached", session_id=session_id, route_generation=1, current_node_id=node_id
    )


async def wire_events(
    attachment: Attachment, node_id: str, last_event_id: int | None
) -> AsyncGenerator[WireEvent, None]:
    session_id = attachment.session_id
    yield attached(session_id, node_id)
    yield wire_event("process_started", process_id=session_id, pid=attachment.status.pid)
    failure = None
    try:
        async with aclosing(attachment.events(last_event_id)) as events:
            async for event in events:
                yield _encode(event, session_id)
    except SpaceboxError as error:
        failure = error
    for last in _closing_events(failure):
        yield last


async def watch_events(
    services: Services, handle: Handle, last_event_id: int | None
) -> AsyncGenerator[WireEvent, None]:
    """Watching has begun by the time that this returns, so a missing path is a 404."""
    batches, ids = services.files.watch(handle), itertools.count((last_event_id or 0) + 1)
    await anext(batches)

    async def events() -> AsyncGenerator[WireEvent, None]:
        failure, seqs = None, itertools.count(1)
        try:
            async with aclosing(batches):
                yield attached(handle.session.id, services.sandboxes.node_of(handle.sandbox))
                if last_event_id is not None:
                    yield wire_event(
                        "resync_required", next(ids), reason="cursor_replay_unavailable"
                    )
                async for batch in batches:
                    if batch.lost:
                        yield wire_event(
                            "resync_required", next(ids), reason="file_watch_restarted"
                        )
                    for path, kind in batch.events:
                        yield wire_event(
                            "file_event", next(ids), seq=next(seqs), path=path, kind=kind
                        )
        except SpaceboxError as error:
            failure = error
        for last in _closing_events(failure):
            yield last._replace(id=next(ids))

    return events()


def _closing_events(failure: SpaceboxError | None) -> list[WireEvent]:
    if failure is None or isinstance(failure, SessionEndedError):
        return [wire_event("closed", reason="revoked" if failure else "backend_closed")]
    return [wire_event("error", **data_plane_body(failure)), wire_event("closed", reason="error")]


async def session_stream(call: Call, handle: Handle, *, background: bool = False) -> Response:
    if handle.session.kind == "file_watch":
        return EventStream(_as_sse(await watch_events(call.services, handle, call.last_event_id)))
    attachment = await call.services.commands.attach(handle, writable=False, blocking=call.lossless)
    attachment.background = background
    return await event_stream(call, attachment)


async def _as_sse(
    events: AsyncGenerator[WireEvent, None], first: WireEvent | None = None
) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        if first:
            yield sse(*first)
        async for event in events:
            yield sse(*event)


async def event_stream(
    call: Call, attachment: Attachment, first: WireEvent | None = None, status_code: int = 200
) -> Response:
    node_id = call.services.sandboxes.node_of(attachment.handle.sandbox)
    attachment.deadline = call.deadline
    body = _as_sse(wire_events(attachment, node_id, call.last_event_id), first)
    if attachment.status.output:  # It has ended already, so one write will do.
        whole = b"".join([piece async for piece in body])
        return Response(whole, status_code, EVENT_HEADERS, "text/event-stream")
    return EventStream(body, status_code, attachment.keep_reading if call.lossless else None)


def _encode(event: Event, process_id: str) -> WireEvent:
    match event:
        case OutputEvent(event_id, chunk):
            # By hand, since json.dumps would scan all the base64 for what to escape.
            data = base64.b64encode(chunk.data).decode()
            text = f'{{"type": "{chunk.stream}", "seq": {chunk.seq}, "data_base64": "{data}"}}'
            return WireEvent(chunk.stream, text, event_id)
        case Resync(event_id, reason):
            return wire_event("resync_required", event_id, reason=reason)
        case Exited(end, truncated):
            return wire_event(
                "process_exited",
                process_id=process_id,
                exit_code=end.code,
                status=end.status,
                reason=end.reason,
                output_truncated=truncated,
                usage=vars(end.usage) if end.usage else None,
            )
