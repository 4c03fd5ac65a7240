"""Routes for watching a sandbox: what it uses, and what is done to it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from fastapi import APIRouter, Response
from pydantic import BaseModel

from spacebox.api.common.context import Call, Context
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, sse
from spacebox.api.native import views
from spacebox.model.errors import NotFoundError, NotRunningError, UnavailableError

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["monitoring"])


class Stats(BaseModel):
    """CPU, memory and tasks are the VMM's, on the host. A limit of 0 means none."""

    sandbox_id: str
    cpu_max: str
    cpu_usage_usec: int
    memory_max: int
    memory_current: int
    pids_max: int
    pids_current: int
    network_tx_bytes: int
    network_rx_bytes: int
    net_gateway_reachable: bool
    tcp_active_connections: int = 0
    tcp_total_connections: int = 0
    tcp_denied_connections: int = 0
    udp_active_mappings: int = 0  # No UDP is ever forwarded.
    bytes_forwarded: int = 0


async def _stats(call: Call, sandbox_id: str) -> Stats:
    usage, counters = await call.services.sandboxes.usage(call.organization_id, sandbox_id)
    gateway = vars(counters) if counters else {}
    return Stats(
        sandbox_id=sandbox_id, net_gateway_reachable=bool(counters), **vars(usage), **gateway
    )


@router.get("/stats", operation_id="getSandboxStats")
async def get_stats(sandbox_id: str, call: Context) -> Stats:
    """This is no access: it neither wakes a sandbox nor keeps it awake."""
    return await _stats(call, sandbox_id)


@router.get("/metrics-stream", operation_id="streamSandboxMetrics", responses=EVENT_STREAM)
async def stream_metrics(sandbox_id: str, call: Context) -> Response:
    """Once a second while the sandbox has a VM, until it is deleted."""
    await call.services.sandboxes.get(call.organization_id, sandbox_id)

    async def events() -> AsyncGenerator[bytes, None]:
        with suppress(NotFoundError):
            while True:
                with suppress(NotRunningError, UnavailableError):
                    yield sse("metrics", (await _stats(call, sandbox_id)).model_dump_json())
                await asyncio.sleep(1)

    return EventStream(events())


@router.get("/lifecycle-events", operation_id="streamLifecycleEvents", responses=EVENT_STREAM)
async def stream_lifecycle_events(sandbox_id: str, call: Context) -> Response:
    """The events of each of the sandbox's operations in turn, until it is deleted."""
    service = call.services.operations
    await call.services.sandboxes.get(call.organization_id, sandbox_id)

    async def events() -> AsyncGenerator[bytes, None]:
        position, after = divmod(call.last_event_id or 0, 2**20)
        async for operation in service.history(sandbox_id, position):
            async for event in service.follow(
                operation, after if operation.position == position else 0
            ):
                data = views.OperationEvent.of(operation, event).model_dump_json()
                yield sse(event.type, data, operation.position * 2**20 + event.sequence)

    return EventStream(events())
