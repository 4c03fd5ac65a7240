"""Routes for making, listing and revoking sessions."""

from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.common.fields import Size
from spacebox.api.common.streaming import EVENT_STREAM
from spacebox.api.native.commands.events import session_stream
from spacebox.api.native.commands.processes import Attach, CreateCommand
from spacebox.api.native.paging import Page, Paging
from spacebox.control.sessions import SESSION_SECONDS, Token
from spacebox.model import records
from spacebox.model.errors import NotFoundError
from spacebox.model.records import SessionKind
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import WatchTarget
from spacebox.model.sandbox.spec import Port, PortProtocol

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["sessions"])

SessionState = Literal["pending", "open", "closed", "revoked"]


class CreateTerminal(fields.Body):
    command: Annotated[
        fields.Argv | None, BeforeValidator(lambda argv: None if argv == [] else argv)
    ] = None
    cwd: fields.GuestPath | None = None
    env: fields.CommandEnv = Field(default_factory=dict)
    user: fields.User | None = None
    timeout: fields.Duration | None = None
    size: Size | None = None
    start: bool = Field(default=False, description="Start now, rather than at the first attach.")


class CreateWatch(fields.Body):
    path: fields.GuestPath
    recursive: bool = False
    user: fields.User | None = None


class CreatePortSession(fields.Body):
    port: Annotated[int, Field(ge=1, le=65535)]
    protocol: PortProtocol


class Session(BaseModel):
    id: str
    sandbox_id: str
    kind: SessionKind
    state: SessionState
    reconnect_count: int
    last_reconnect_reason: None = None
    scopes: list[str]
    command: list[str] | None
    target_port: int | None
    target_protocol: PortProtocol | None
    target_path: str | None
    attach: Attach | None
    created_at: datetime
    updated_at: datetime
    expires_at: datetime

    @classmethod
    def of(
        cls, session: records.Session, token: Token | None = None, live: set[str] | None = None
    ) -> Self:
        """`live` are the processes that run, if that is known."""
        target = session.target
        state: SessionState = "open" if session.started else "pending"
        if session.started and isinstance(target, Command) and live is not None:
            state = "open" if session.id in live else "closed"
        return cls(
            id=session.id,
            sandbox_id=session.sandbox_id,
            kind=session.kind,
            state="revoked" if session.revoked else state,
            reconnect_count=0 if isinstance(target, Port) else session.reconnects,
            scopes=[f"{session.kind}:connect"],
            command=target.argv if isinstance(target, Command) else None,
            target_port=target.number if isinstance(target, Port) else None,
            target_protocol=target.protocol if isinstance(target, Port) else None,
            target_path=target.path if isinstance(target, WatchTarget) else None,
            attach=Attach.of(session, token) if token else None,
            created_at=to_time(session.created_at),
            updated_at=to_time(session.updated_at),
            expires_at=to_time(session.updated_at + SESSION_SECONDS),
        )


async def _create(
    call: Call,
    sandbox_id: str,
    kind: SessionKind,
    command: Command,
    body: CreateCommand | CreateTerminal,
) -> Session:
    owner, key = call.organization_id, call.idempotency_key(body)
    if not body.start:
        handle, token = await call.services.sessions.create(owner, sandbox_id, kind, command, key)
        return Session.of(handle.session, token)
    attachment, token = await call.services.commands.run(
        owner, sandbox_id, command, key, kind=kind, reading=False
    )
    view = Session.of(attachment.handle.session, token)
    view.state = "open"
    return view


@router.post("/process-sessions", status_code=201, operation_id="createProcessSession")
async def create_process_session(sandbox_id: str, body: CreateCommand, call: Context) -> Session:
    return await _create(call, sandbox_id, "process", body.value, body)


@router.post("/terminal-sessions", status_code=201, operation_id="createTerminalSession")
async def create_terminal_session(sandbox_id: str, body: CreateTerminal, call: Context) -> Session:
    argv, size = body.command or ["/bin/sh"], (body.size or Size()).value
    command = Command(argv, body.cwd, body.env, body.user, body.timeout, stdin=True, pty=size)
    return await _create(call, sandbox_id, "terminal", command, body)


@router.post("/file-watch-sessions", status_code=201, operation_id="createFileWatchSession")
async def create_file_watch_session(sandbox_id: str, body: CreateWatch, call: Context) -> Session:
    watch = WatchTarget(body.path, body.recursive, body.user)
    handle, token = await call.services.sessions.create(
        call.organization_id, sandbox_id, "file_watch", watch, call.idempotency_key(body)
    )
    return Session.of(handle.session, token)


@router.post("/port-sessions", status_code=201, operation_id="createPortSession")
async def create_port_session(sandbox_id: str, body: CreatePortSession, call: Context) -> Session:
    handle, token = await call.services.ports.create_session(
        call.organization_id, sandbox_id, Port(body.port, body.protocol), call.idempotency_key(body)
    )
    return Session.of(handle.session, token)


@router.post("/protocol-sessions", include_in_schema=False)
async def create_protocol_session() -> None:
    message = "protocol sessions are not offered; a port session carries CDP's HTTP and WebSocket"
    raise NotFoundError(message, resource="route")


@router.get("/sessions", operation_id="listSessions")
async def list_sessions(
    sandbox_id: str, call: Context, window: Paging, kind: SessionKind | None = None
) -> Page[Session]:
    service = call.services.sessions
    sandbox = await call.services.sandboxes.get(call.organization_id, sandbox_id)
    found = await service.page(sandbox, kind, window.after, window.limit + 1)
    live = await service.live_processes(sandbox)
    views = [Session.of(each, live=live) for each in found]
    return window.page(views, lambda view: view.id.partition("_")[2])


@router.get("/sessions/{session_id}", operation_id="getSession")
async def get_session(sandbox_id: str, session_id: str, call: Context) -> Session:
    service = call.services.sessions
    handle = await service.by_id(call.organization_id, sandbox_id, session_id)
    return Session.of(handle.session, live=await service.live_processes(handle.sandbox))


@router.delete("/sessions/{session_id}", operation_id="revokeSession")
async def revoke_session(sandbox_id: str, session_id: str, call: Context) -> Session:
    """Its tokens are void and its streams close. A process runs on, and a terminal is hung up."""
    service = call.services.sessions
    handle = await service.by_id(call.organization_id, sandbox_id, session_id)
    return Session.of(await service.revoke(handle))


@router.get(
    "/sessions/{session_id}/events", operation_id="streamOwnSessionEvents", responses=EVENT_STREAM
)
async def stream_own_session_events(sandbox_id: str, session_id: str, call: Context) -> Response:
    """The session's event stream, for a caller with an API key rather than a session token."""
    handle = await call.services.sessions.by_id(call.organization_id, sandbox_id, session_id)
    return await session_stream(call, handle)
