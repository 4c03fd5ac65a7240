"""Routes for the audit trail."""

from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Query
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, admin_only, operator_only, to_time
from spacebox.api.native.paging import Page, window_of
from spacebox.model import audit
from spacebox.model.ids import is_sandbox_name

router = APIRouter(prefix="/admin/api/v1", tags=["audit"])

_Word = Annotated[str, Field(pattern=r"^[!-~]{1,300}$")]


class AuditQuery(BaseModel):
    """A misspelt filter must not pass for none."""

    model_config = ConfigDict(extra="forbid")

    action: Annotated[_Word | None, Field(description="Or the part before its dot.")] = None
    actor: audit.ActorKind | None = None
    key_id: _Word | None = None
    sandbox_id: fields.Name | None = None
    target: _Word | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    cursor: str | None = None
    limit: Annotated[int, Field(ge=0)] = 0

    @property
    def value(self) -> audit.AuditFilter:
        since, until = (each.timestamp() if each else None for each in (self.since, self.until))
        return audit.AuditFilter(
            action=self.action,
            actor=self.actor,
            key_id=self.key_id,
            sandbox_id=self.sandbox_id,
            target=self.target,
            since=since,
            until=until,
        )


Filtered = Annotated[AuditQuery, Query()]


class AuditEvent(BaseModel):
    id: str
    time: datetime
    action: str
    actor: audit.ActorKind
    key_id: str | None
    request_id: str | None
    sandbox_id: str | None
    target: str | None
    details: dict[str, Any]

    @classmethod
    def of(cls, event: audit.AuditEvent) -> Self:
        details = {k: to_time(v) if k.endswith("_at") else v for k, v in event.details.items()}
        return cls.model_validate(vars(event) | {"time": to_time(event.time), "details": details})


async def _page(call: Call, organization_id: str, query: AuditQuery) -> Page[AuditEvent]:
    window = await window_of(call.request, query.cursor, query.limit)
    if query.sandbox_id and is_sandbox_name(query.sandbox_id):
        query.sandbox_id = await call.services.sandboxes.id_of(organization_id, query.sandbox_id)
    found, last = await call.services.audit.page(
        organization_id, query.value, window.after, window.limit
    )
    return window.page_up_to(list(map(AuditEvent.of, found)), last)


@router.get("/audit", dependencies=[Depends(admin_only)], operation_id="listAuditTrail")
async def list_audit_trail(call: Context, query: Filtered) -> Page[AuditEvent]:
    """The newest first. A page may be short, or empty, and still have a `next_cursor`."""
    return await _page(call, call.organization_id, query)


@router.get(
    "/organizations/{organization}/audit",
    dependencies=[Depends(operator_only)],
    operation_id="listOrganizationAuditTrail",
)
async def list_organization_audit_trail(
    organization: str, call: Context, query: Filtered
) -> Page[AuditEvent]:
    found = await call.services.organizations.get(organization)
    return await _page(call, found.id, query)
