"""The code interpreter's routes."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response
from pydantic import BaseModel

from spacebox.api.common import fields
from spacebox.api.common.streaming import KeepAliveStream
from spacebox.api.e2b import errors
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.envd.context import Guest
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox import code

router = APIRouter()


class Execute(BaseModel):
    code: str
    context_id: fields.Name | None = None
    language: fields.Name | None = None
    env_vars: fields.CommandEnv | None = None


class NewContext(BaseModel):
    language: fields.Name | None = None
    cwd: fields.GuestPath | None = None


@router.post("/execute")
async def execute(body: Execute, guest: Guest) -> Response:
    env = guest.environment | (body.env_vars or {})
    run = code.CodeRun(body.code, body.context_id, body.language, env)
    await anext(events := guest.services.code.execute(guest.sandbox, run))

    async def lines() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield _line(_message(event))
        except SpaceboxError as error:
            if errors.is_gone(error):
                raise  # The connection is cut, which makes an SDK ask whether the sandbox lives.
            yield _line(_message(code.CodeError(type(error).__name__, error.message, "")))
        yield _line({"type": "end_of_execution"})

    return KeepAliveStream(lines(), "application/x-ndjson", _line({"type": "keepalive"}))


@router.post("/contexts")
async def create_context(body: NewContext, guest: Guest) -> code.CodeContext:
    return await guest.services.code.create_context(guest.sandbox, body.language, body.cwd)


@router.get("/contexts")
async def list_contexts(guest: Guest) -> list[code.CodeContext]:
    return await guest.services.code.contexts(guest.sandbox)


@router.delete("/contexts/{context_id}")
async def delete_context(context_id: fields.Name, guest: Guest) -> None:
    await guest.services.code.delete_context(guest.sandbox, context_id)


@router.post("/contexts/{context_id}/restart")
async def restart_context(context_id: fields.Name, guest: Guest) -> None:
    await guest.services.code.restart_context(guest.sandbox, context_id)


def _message(event: code.CodeEvent) -> Message:
    match event:
        case code.CodeOutput():
            return {
                "type": event.stream,
                "text": event.text,
                "timestamp": int(event.timestamp * 1e9),
            }
        case code.CodeResult():
            return {**event.formats, "type": "result", "is_main_result": event.is_main}
        case code.CodeError():
            return {"type": "error", **vars(event)}
        case code.CodeCount():
            return {"type": "number_of_executions", **vars(event)}
    return {"type": "keepalive"}


def _line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"
