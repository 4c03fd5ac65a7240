"""E2B's routes for snapshots."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response

from spacebox.api.common import fields
from spacebox.api.common.context import Context
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.envd.context import CamelModel
from spacebox.api.e2b.sandboxes.lifecycle import visible_sandbox
from spacebox.api.e2b.sandboxes.sources import DEFAULT_TAG, reference_for
from spacebox.model.errors import ConflictError, NotFoundError
from spacebox.model.operations import CheckpointArguments
from spacebox.model.records import Snapshot

router = APIRouter()


class NewSnapshot(CamelModel):
    name: fields.Name | None = None
    memory: bool | None = None


def _view(snapshot: Snapshot) -> Message:
    name = snapshot.label
    names = [name if ":" in name else f"{name}:{DEFAULT_TAG}"] if name else []
    return {"snapshotID": snapshot.id, "names": names}


def _label(name: str | None) -> str | None:
    return name.removesuffix(f":{DEFAULT_TAG}") if name else None


@router.post("/sandboxes/{named}/snapshots", status_code=201)
async def create_snapshot(named: str, call: Context, body: NewSnapshot | None = None) -> Message:
    body, owner = body or NewSnapshot(), (await visible_sandbox(call, named)).organization_id
    if body.name:
        with suppress(NotFoundError):
            await reference_for(call, body.name)
            # A create by this name would get the template.
            raise ConflictError(f"{body.name} is a template; give the snapshot another name")
    service = call.services.snapshots
    operation = await service.checkpoint(
        owner, named, _label(body.name), call.idempotency_key(body), memory=body.memory is not False
    )
    await call.services.operations.outcome(operation)
    return _view(await service.get(owner, operation.arguments_as(CheckpointArguments).snapshot_id))


@router.get("/snapshots")
async def list_snapshots(
    call: Context,
    response: Response,
    sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    after: Annotated[str | None, Query(alias="nextToken")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> list[Message]:
    only = {"state": "ready"} | ({"label": label} if (label := _label(name)) else {})
    found = await call.services.snapshots.page(
        call.organization_id, sandbox_id, after, limit + 1, **only
    )
    if len(found) > limit:
        response.headers["x-next-token"] = found[limit - 1].id
    return [_view(each) for each in found[:limit]]
