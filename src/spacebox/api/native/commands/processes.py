"""Routes for starting commands and steering their processes."""

from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.common.errors import DATA_PLANE
from spacebox.api.common.fields import Size
from spacebox.api.common.streaming import EVENT_STREAM
from spacebox.api.native import views
from spacebox.api.native.commands.events import event_stream, session_stream, wire_event
from spacebox.api.native.paging import Page, Paging
from spacebox.api.native.views import omitted
from spacebox.control.commands.streams import ProcessInput
from spacebox.control.sessions import SESSION_SECONDS, Handle, Token
from spacebox.model.errors import InvalidRequestError
from spacebox.model.records import Session
from spacebox.model.sandbox import command_limits, commands, spec

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["commands"])

_STARTING_ROUTES = ("/commands", "/process-sessions", "/terminal-sessions")


class CommandLimits(fields.StrictBody):
    """Limits for a command and all its descendants, which end when it does."""

    cpu_time: fields.Duration | None = None
    memory_mib: Annotated[int, Field(ge=4, le=2**30)] | None = None
    processes: Annotated[int, Field(ge=1, le=2**20)] | None = None
    output_bytes: fields.Offset | None = None


class CreateCommand(fields.Body):
    command: fields.Argv
    cwd: fields.GuestPath | None = None
    env: fields.CommandEnv = Field(default_factory=dict)
    user: fields.User | None = None
    timeout: fields.Duration | None = None
    stdin: bool | None = None
    start: bool = Field(default=False, description="Start now, rather than at the first attach.")
    pty: Size | None = None
    limits: CommandLimits | None = None

    @property
    def value(self) -> commands.Command:
        return commands.Command(
            argv=self.command,
            cwd=self.cwd,
            env=self.env,
            user=self.user,
            timeout=self.timeout,
            stdin=bool(self.stdin),
            pty=self.pty.value if self.pty else None,
            limits=command_limits.Limits(**vars(self.limits)) if self.limits else None,
        )


class Signal(fields.Body):
    signal: fields.SignalNumber
    group: bool = Field(default=False, description="Signal the whole process group.")


class Attach(BaseModel):
    url: str
    events_url: str | None
    token: str
    expires_at: datetime
    token_transport: list[str]

    @classmethod
    def of(cls, session: Session, token: Token) -> Self:
        target, base = session.target, f"{DATA_PLANE}{session.id}"
        proxied = isinstance(target, spec.Port) and target.protocol == "http"
        return cls(
            url=f"{base}/proxy" if proxied else f"{base}/attach",
            events_url=f"{base}/events" if session.kind in ("process", "file_watch") else None,
            token=token.secret,
            expires_at=to_time(token.expires_at),
            token_transport=["first_frame", "sec_websocket_protocol", "authorization_header"][
                proxied:
            ],
        )


class Command(BaseModel):
    session_id: str
    process_id: str
    sandbox_id: str
    state: Literal["pending", "open"]
    attach: Attach
    created_at: datetime
    updated_at: datetime
    expires_at: datetime

    @classmethod
    def of(cls, session: Session, token: Token, *, started: bool) -> Self:
        return cls(
            session_id=session.id,
            process_id=session.id,
            sandbox_id=session.sandbox_id,
            state="open" if started or session.started else "pending",
            attach=Attach.of(session, token),
            created_at=to_time(session.created_at),
            updated_at=to_time(session.updated_at),
            expires_at=to_time(session.updated_at + SESSION_SECONDS),
        )


class Process(BaseModel):
    process_id: str
    pid: int
    command: list[str]
    cwd: str | None
    user: str | None
    tag: str | None = None
    stdin_bytes: int
    last_seq: int = Field(description="That of its newest piece of output.")
    created_at: datetime
    state: Literal["exited"] | None = omitted()
    exit_code: int | None = omitted()
    exit_status: commands.ExitStatus | None = omitted()
    reason: commands.ExitReason | None = omitted()
    signal: int | None = omitted()
    ended_at: datetime | None = omitted()
    usage: commands.CommandUsage | None = omitted()

    @classmethod
    def of(cls, session: Session, status: commands.ProcessStatus) -> Self:
        command = session.command
        process = cls(
            process_id=session.id,
            pid=status.pid,
            command=command.argv,
            cwd=command.cwd,
            user=command.user,
            tag=command.tag,
            stdin_bytes=status.stdin_bytes,
            last_seq=status.last_seq,
            created_at=to_time(session.created_at),
        )
        if end := status.exit:
            process.state, process.ended_at = "exited", to_time(end.ended_at)
            process.exit_code, process.exit_status = end.code, end.status
            process.reason, process.signal, process.usage = end.reason, end.signal, end.usage
        return process


@router.post(
    "/commands",
    status_code=201,
    operation_id="createCommand",
    response_model=Command,
    responses={201: EVENT_STREAM[200]},
)
async def create_command(sandbox_id: str, body: CreateCommand, call: Context) -> Command | Response:
    """With `Accept: text/event-stream`, the reply is the command's event stream."""
    if body.pty and call.wants_events and not body.start:
        raise InvalidRequestError(
            "a terminal is started by a WebSocket, or by `start`", field="pty"
        )
    owner, key = call.organization_id, call.idempotency_key(body)
    if not (body.start or call.wants_events):
        handle, token = await call.services.sessions.create(
            owner, sandbox_id, "process", body.value, key
        )
        return Command.of(handle.session, token, started=False)
    attachment, token = await call.services.commands.run(
        owner,
        sandbox_id,
        body.value,
        key,
        writable=body.start,
        reading=call.wants_events,
        blocking=call.lossless,
    )
    view = Command.of(attachment.handle.session, token, started=body.start)
    if not call.wants_events:
        return view
    first = wire_event("command", command=view.model_dump(mode="json"))
    return await event_stream(call, attachment, first, status_code=201)


@router.post("/commands:cancel", operation_id="cancelCommand")
async def cancel_command(sandbox_id: str, call: Context) -> views.Ok:
    """Kills the command or terminal that was asked for with this request's `Idempotency-Key`.

    If that request has yet to arrive, it will be refused.
    """
    keys = [call.stored_key(router.prefix + route) for route in _STARTING_ROUTES]
    if None in keys:
        message = "send the Idempotency-Key of the request that is to be cancelled"
        raise InvalidRequestError(message, field="Idempotency-Key")
    await call.services.commands.cancel(call.organization_id, sandbox_id, [*filter(None, keys)])
    return views.Ok()


@router.get("/processes", operation_id="listProcesses")
async def list_processes(
    sandbox_id: str, call: Context, window: Paging, ended: bool = False
) -> Page[Process]:
    """Those that run. With `ended`, also the commands that have ended, the newest first."""
    if ended:
        found, last = await call.services.commands.recent(
            call.organization_id, sandbox_id, window.after, window.limit
        )
        return window.page_up_to([Process.of(*each) for each in found], last)
    running = await call.services.commands.running(call.organization_id, sandbox_id)
    return window.page_of_all([Process.of(*each) for each in running], lambda p: p.process_id)


async def _handle(call: Call, sandbox_id: str, process_id: str) -> Handle:
    return await call.services.sessions.by_id(
        call.organization_id, sandbox_id, process_id, "process"
    )


async def _input(call: Call, sandbox_id: str, process_id: str) -> ProcessInput:
    return call.services.commands.input(await _handle(call, sandbox_id, process_id))


@router.get("/processes/{process_id}", operation_id="getProcess")
async def get_process(sandbox_id: str, process_id: str, call: Context) -> Process:
    handle = await _handle(call, sandbox_id, process_id)
    return Process.of(handle.session, await call.services.commands.status(handle))


@router.post("/processes/{process_id}:kill", operation_id="killProcess")
async def kill_process(sandbox_id: str, process_id: str, call: Context) -> views.Ok:
    """Ends the process and all its descendants. One that has yet to start never will."""
    await call.services.commands.kill(await _handle(call, sandbox_id, process_id))
    return views.Ok()


@router.post("/processes/{process_id}:signal", operation_id="signalProcess")
async def signal_process(sandbox_id: str, process_id: str, body: Signal, call: Context) -> views.Ok:
    await (await _input(call, sandbox_id, process_id)).signal(body.signal, group=body.group)
    return views.Ok()


@router.post("/processes/{process_id}:resize", operation_id="resizeProcess")
async def resize_process(sandbox_id: str, process_id: str, body: Size, call: Context) -> views.Ok:
    await (await _input(call, sandbox_id, process_id)).resize(body.value)
    return views.Ok()


@router.post("/processes/{process_id}/stdin", operation_id="writeProcessInput")
async def write_process_input(
    sandbox_id: str,
    process_id: str,
    call: Context,
    offset: Annotated[fields.Offset | None, Query()] = None,
    close: bool = False,
) -> views.Ok:
    """The body is raw bytes. With the `offset` at which they belong, a retry repeats none."""
    data = await call.request.body()  # First, since the session may be revoked while it arrives.
    stdin = await _input(call, sandbox_id, process_id)
    await stdin.write(data, offset)
    if close:
        await stdin.close()
    return views.Ok()


@router.get(
    "/processes/{process_id}/events", operation_id="streamProcessEvents", responses=EVENT_STREAM
)
async def stream_process_events(
    sandbox_id: str, process_id: str, call: Context, background: bool = False
) -> Response:
    """The session's event stream, for a caller with an API key rather than a session token.

    With `background` it also has what the command's children have written since it ended.
    """
    handle = await _handle(call, sandbox_id, process_id)
    return await session_stream(call, handle, background=background)
