"""Routes for seeing a sandbox's network policy and its traffic."""

import re
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from spacebox.api.common.context import Context, to_time
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, sse
from spacebox.api.native.paging import Page, Paging
from spacebox.model.network import suggestions, traffic
from spacebox.model.network.policy import NetworkPolicy

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["network"])

IfMatch = Annotated[
    str | None,
    Header(
        description="The ETag of the network policy as it was read. If that has changed since, "
        "the answer is 412 and nothing is updated."
    ),
]


def entity_tags(if_match: str | None) -> list[str] | None:
    """Parse If-Match; None means any. Weak tags count too: a compressing proxy weakens ours."""
    if if_match is None or if_match.strip() == "*":
        return None
    return re.findall("[0-9a-f]{32}", if_match)


class EgressEvent(BaseModel):
    sequence: int
    event_type: str
    verdict: traffic.Verdict
    protocol: traffic.TrafficKind
    host: str
    port: int | None
    method: str | None
    path: str | None
    rule: str | None
    reason: str | None
    message: str | None
    credentials: list[str]
    created_at: datetime

    @classmethod
    def of(cls, event: traffic.EgressEvent) -> Self:
        return cls(
            **vars(event), event_type=f"egress.{event.verdict}", created_at=to_time(event.time)
        )


class EgressDestination(BaseModel):
    verdict: traffic.Verdict
    protocol: traffic.TrafficKind
    host: str
    port: int | None
    methods: list[str] | None
    path_prefix: str | None
    reason: str | None
    message: str | None
    allow: str | None


class EgressSummary(BaseModel):
    """`complete` is false if the sandbox tried more destinations than are kept."""

    destinations: list[EgressDestination]
    complete: bool


@router.get("/network-policy", operation_id="getNetworkPolicy", response_model=NetworkPolicy)
async def get_network_policy(sandbox_id: str, call: Context) -> Response:
    policy = await call.services.egress.policy(call.organization_id, sandbox_id)
    return JSONResponse(policy.as_json(), headers={"etag": f'"{policy.digest}"'})


@router.get(
    "/suggested-network-policy", operation_id="suggestNetworkPolicy", response_model=NetworkPolicy
)
async def suggest_network_policy(sandbox_id: str, call: Context, denied: bool = False) -> Response:
    """The narrowest policy that covers what the sandbox did; with `denied`, what it tried too."""
    current = await call.services.egress.policy(call.organization_id, sandbox_id)
    found = await call.services.egress.contacts(call.organization_id, sandbox_id)
    return JSONResponse(suggestions.suggest(current, found.contacts, denied=denied).as_json())


@router.get("/egress-summary", operation_id="getEgressSummary")
async def get_egress_summary(sandbox_id: str, call: Context) -> EgressSummary:
    found = await call.services.egress.contacts(call.organization_id, sandbox_id)
    each = [EgressDestination(**vars(c), allow=suggestions.allow_flag(c)) for c in found.contacts]
    return EgressSummary(destinations=each, complete=found.complete)


@router.get(
    "/egress-events",
    operation_id="listEgressEvents",
    response_model=Page[EgressEvent],
    responses=EVENT_STREAM,
)
async def list_egress_events(
    sandbox_id: str, call: Context, window: Paging, after: Annotated[int, Query(ge=0)] = 0
) -> Page[EgressEvent] | Response:
    """The oldest first. A gap in `sequence` means that older events were evicted."""
    service, owner = call.services.egress, call.organization_id
    if window.after and window.after.isdecimal():
        after = int(window.after)
    if not call.wants_events:
        events = await service.events(owner, sandbox_id, after, window.limit + 1)
        return window.page([EgressEvent.of(event) for event in events], lambda e: str(e.sequence))
    await call.services.sandboxes.get(owner, sandbox_id)

    async def follow() -> AsyncGenerator[bytes, None]:
        async for event in service.follow(owner, sandbox_id, call.last_event_id or after):
            view = EgressEvent.of(event)
            yield sse(view.event_type, view.model_dump_json(), view.sequence)

    return EventStream(follow())
