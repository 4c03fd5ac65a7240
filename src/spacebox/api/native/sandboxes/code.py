"""Routes for a sandbox's code interpreter."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context
from spacebox.api.common.errors import data_plane_body
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, typed_event
from spacebox.api.native.paging import Page, Paging
from spacebox.model.errors import SpaceboxError
from spacebox.model.records import Sandbox
from spacebox.model.sandbox import code

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}/code", tags=["code"])

_TYPES = {
    code.CodeOutput: "output",
    code.CodeResult: "result",
    code.CodeError: "exception",
    code.CodeCount: "count",
}


class RunCode(fields.StrictBody):
    code: str
    context_id: fields.Name | None = None
    language: fields.Name | None = None
    env: fields.CommandEnv = Field(default_factory=dict)
    timeout: fields.Duration | None = None


class CreateContext(fields.StrictBody):
    language: fields.Name | None = None
    cwd: fields.GuestPath | None = None


async def _sandbox(call: Call, sandbox_id: str) -> Sandbox:
    return await call.services.sandboxes.get(call.organization_id, sandbox_id)


@router.post("/executions", operation_id="runCode", responses=EVENT_STREAM)
async def run_code(sandbox_id: str, body: RunCode, call: Context) -> Response:
    """Closing the stream interrupts the code, and keeps the context's state."""
    run = code.CodeRun(body.code, body.context_id, body.language, body.env, body.timeout)
    await anext(events := call.services.code.execute(await _sandbox(call, sandbox_id), run))

    async def stream() -> AsyncGenerator[bytes, None]:
        last: dict[str, Any] = {"type": "end"}
        try:
            async with aclosing(events):
                async for event in events:
                    yield typed_event({"type": _TYPES[type(event)], **vars(event)})
        except SpaceboxError as error:
            last = {"type": "error", **data_plane_body(error)}
        yield typed_event(last)

    return EventStream(stream())


@router.get("/contexts", operation_id="listCodeContexts")
async def list_contexts(sandbox_id: str, call: Context, window: Paging) -> Page[code.CodeContext]:
    found = await call.services.code.contexts(await _sandbox(call, sandbox_id))
    return window.page_of_all(found, lambda context: context.id)


@router.post("/contexts", status_code=201, operation_id="createCodeContext")
async def create_context(sandbox_id: str, body: CreateContext, call: Context) -> code.CodeContext:
    sandbox = await _sandbox(call, sandbox_id)
    return await call.services.code.create_context(sandbox, body.language, body.cwd)


@router.post("/contexts/{context_id}:restart", operation_id="restartCodeContext")
async def restart_context(sandbox_id: str, context_id: fields.Name, call: Context) -> None:
    await call.services.code.restart_context(await _sandbox(call, sandbox_id), context_id)


@router.delete("/contexts/{context_id}", status_code=204, operation_id="deleteCodeContext")
async def delete_context(sandbox_id: str, context_id: fields.Name, call: Context) -> None:
    await call.services.code.delete_context(await _sandbox(call, sandbox_id), context_id)
