"""Routes for following an operation."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Response

from spacebox.api.common.context import Context
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, sse
from spacebox.api.native import views
from spacebox.api.native.paging import Page, Paging

router = APIRouter(prefix="/v1/operations/{operation_id}", tags=["operations"])


@router.get("", operation_id="getOperation")
async def get_operation(operation_id: str, call: Context) -> views.Operation:
    service = call.services.operations
    return views.Operation.of(await service.get(call.organization_id, operation_id, call.wait))


@router.get(
    "/events",
    operation_id="listOperationEvents",
    response_model=Page[views.OperationEvent],
    responses=EVENT_STREAM,
)
async def list_operation_events(
    operation_id: str, call: Context, window: Paging
) -> Page[views.OperationEvent] | Response:
    service = call.services.operations
    operation = await service.get(call.organization_id, operation_id, 0)
    if not call.wants_events:
        events = [views.OperationEvent.of(operation, e) for e in await service.events(operation, 0)]
        return window.page_of_all(events, lambda event: f"{event.sequence:09}")
    after = call.last_event_id or 0

    async def follow() -> AsyncGenerator[bytes, None]:
        async for event in service.follow(operation, after):
            data = views.OperationEvent.of(operation, event).model_dump_json()
            yield sse(event.type, data, event.sequence)

    return EventStream(follow())
