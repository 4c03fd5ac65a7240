"""Routes for a sandbox's life."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field, model_validator

from spacebox.api.native import fields, views
from spacebox.api.native.context import Call, Context
from spacebox.api.native.fields import refuse
from spacebox.api.native.lifetimes import AutoLifecycle, LifetimeFields
from spacebox.api.native.paging import Page, Paging
from spacebox.api.native.streaming import EVENT_STREAM, EventStream, typed_event
from spacebox.control.sandboxes import NewSandbox
from spacebox.model.errors import InvalidRequestError, NotFoundError
from spacebox.model.ids import check_id
from spacebox.model.lifecycle import Action, State
from spacebox.model.policy import NetworkPolicy
from spacebox.model.records import Operation
from spacebox.model.search import Search
from spacebox.model.settings import MIN_DISK_MIB, MIN_MEMORY_MIB

T = TypeVar("T")

router = APIRouter(prefix="/v1/sandboxes", tags=["sandboxes"])

_VERBS = (
    *(Action.PAUSE, Action.SUSPEND, Action.WAKE, Action.RESUME, Action.RESTORE),
    *(Action.STOP, Action.KILL, Action.START),
)


class Resources(fields.Body):
    vcpu: Annotated[int, Field(ge=1)] | None = None
    memory_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] | None = None
    disk_mib: Annotated[int, Field(ge=MIN_DISK_MIB)] | None = None


class CreateSandbox(LifetimeFields):
    template: fields.TemplateReference = "seed"
    runtime: Annotated[
        Literal["firecracker", "fc", "cloud-hypervisor", "ch", "gvisor", "gv"] | None,
        refuse(
            "Cloud Hypervisor and gVisor are not offered; leave it out for the best the host has",
            unless=lambda name: name in ("firecracker", "fc"),
        ),
    ] = None
    require_isolation: Literal["hardware"] | None = None
    name: fields.Name | None = None
    env: fields.SandboxEnv = Field(default_factory=dict)
    metadata: fields.Labels = Field(default_factory=dict)
    resources: Resources | None = None
    ephemeral: bool = False
    network_policy: NetworkPolicy | None = None
    snapshot_id: str | None = Field(
        default=None, description="To start from, in place of a template."
    )
    volume_mounts: Annotated[
        list[Any] | None, refuse("volumes are not offered", unless=lambda v: not v)
    ] = None


class Change(fields.Body, Generic[T]):
    mode: Literal["set", "inherit_template_default"]
    policy: T | None = None

    @model_validator(mode="after")
    def _has_a_policy_to_set(self) -> Self:
        if (self.mode == "set") != (self.policy is not None):
            raise ValueError('mode "set" needs a policy, and no other mode takes one')
        return self


class UpdateSandbox(fields.Body):
    metadata: fields.Labels | None = None
    network_policy: Change[NetworkPolicy] | None = None
    resources: Annotated[Any, refuse("a sandbox can't be resized")] = None
    auto_lifecycle: Change[AutoLifecycle] | None = None


class Filters(BaseModel):
    state: list[State] = Field(default=[], max_length=len(State), description="Any one of them.")
    search: Annotated[fields.Text, Field(max_length=1024)] = Field(
        default="", description="A piece of the id, the name, the template or a metadata value."
    )
    metadata: list[Annotated[fields.Text, Field(pattern="=")]] = Field(
        default=[], max_length=64, description="KEY=VALUE. All must hold."
    )

    @property
    def value(self) -> Search:
        pairs = (each.partition("=") for each in self.metadata)
        return Search(tuple(self.state), self.search, tuple((k, v) for k, _, v in pairs))


class SetTimeout(fields.Body):
    timeout: fields.WholeSeconds


async def accepted(call: Call, operation: Operation) -> views.Accepted:
    service = call.services.sandboxes
    if call.wait and not operation.done:
        operation = await service.operation(call.organization_id, operation.id, call.wait)
    reply = views.Accepted(operation_id=operation.id, sandbox_id=operation.sandbox_id)
    reply.sandbox_ids = operation.arguments.get("sandbox_ids")
    if operation.action is Action.CHECKPOINT:
        reply.snapshot_id = operation.arguments["snapshot_id"]
    if operation.done:
        reply.operation = views.Operation.of(operation)
        with suppress(NotFoundError):
            sandbox = await service.get(call.organization_id, operation.sandbox_id)
            reply.sandbox = views.Sandbox.of(sandbox)
    return reply


@router.post("", status_code=202, operation_id="createSandbox")
async def create_sandbox(body: CreateSandbox, call: Context) -> views.Accepted:
    if body.snapshot_id and "template" in body.model_fields_set:
        raise InvalidRequestError("a snapshot has its own template", field="template")
    new = NewSandbox(
        template=body.template,
        name=body.name,
        env=body.env,
        metadata=body.metadata,
        resources=body.resources.model_dump(exclude_none=True) if body.resources else {},
        hardware_only=body.require_isolation == "hardware",
        ephemeral=body.ephemeral,
        network_policy=body.network_policy,
        lifetime=body.lifetime,
        snapshot_id=None
        if body.snapshot_id is None
        else check_id("snap", body.snapshot_id, "snapshot_id"),
    )
    operation = await call.services.sandboxes.create(call.organization_id, new, call.once(body))
    if body.ephemeral:
        call.services.holds.expect(operation.sandbox_id)
    return await accepted(call, operation)


@router.get("", operation_id="listSandboxes")
async def list_sandboxes(
    call: Context, window: Paging, filters: Annotated[Filters, Query()]
) -> Page[views.Sandbox]:
    found = await call.services.sandboxes.page(
        call.organization_id, window.after, window.limit + 1, search=filters.value
    )
    return window.page([views.Sandbox.of(each) for each in found], lambda sandbox: sandbox.id)


@router.get("/{sandbox_id}", operation_id="getSandbox")
async def get_sandbox(sandbox_id: str, call: Context) -> views.Sandbox:
    return views.Sandbox.of(await call.services.sandboxes.get(call.organization_id, sandbox_id))


@router.patch("/{sandbox_id}", status_code=202, operation_id="updateSandbox")
async def update_sandbox(sandbox_id: str, body: UpdateSandbox, call: Context) -> views.Accepted:
    """A new network policy is in force, for open connections too, before this is answered."""
    service, change = call.services.sandboxes, body.auto_lifecycle
    default_policy, default_lifetime = await service.defaults(call.organization_id, sandbox_id)
    policy = (body.network_policy.policy or default_policy) if body.network_policy else None
    idle = change.policy.as_policy() if change and change.policy else default_lifetime.idle
    operation = await service.update(
        call.organization_id,
        sandbox_id,
        call.once(body),
        policy=policy,
        metadata=body.metadata,
        lifetime=(lambda before: replace(before, idle=idle)) if change else None,
    )
    return await accepted(call, operation)


@router.post("/{sandbox_id}:set_timeout", operation_id="setSandboxTimeout")
async def set_sandbox_timeout(sandbox_id: str, body: SetTimeout, call: Context) -> views.Timeout:
    service = call.services.sandboxes
    await service.set_timeout(call.organization_id, sandbox_id, body.timeout, call.once(body))
    view = views.Sandbox.of(await service.get(call.organization_id, sandbox_id))
    return views.Timeout(
        sandbox_id=sandbox_id, idle_timeout=view.idle_timeout, expires_at=view.expires_at
    )


@router.get("/{sandbox_id}/hold", operation_id="holdSandbox", responses=EVENT_STREAM)
async def hold_sandbox(sandbox_id: str, call: Context) -> Response:
    """An ephemeral sandbox lives for as long as someone keeps this stream open."""
    await call.services.sandboxes.get(call.organization_id, sandbox_id)

    async def events() -> AsyncGenerator[bytes, None]:
        with call.services.holds.hold(sandbox_id):
            yield typed_event({"type": "held"})
            await call.services.sandboxes.until_deleted(sandbox_id)

    return EventStream(events())


def _action(action: Action) -> Callable[[str, Call], Awaitable[views.Accepted]]:
    async def act(sandbox_id: str, call: Context) -> views.Accepted:
        service = call.services.sandboxes
        operation = await service.act(call.organization_id, sandbox_id, action, call.once())
        return await accepted(call, operation)

    return act


for _each in (Action.DELETE, *_VERBS):
    router.add_api_route(
        "/{sandbox_id}" if _each is Action.DELETE else f"/{{sandbox_id}}:{_each}",
        _action(_each),
        methods=["DELETE" if _each is Action.DELETE else "POST"],
        status_code=202,
        operation_id=f"{_each}Sandbox",
        name=f"{_each}_sandbox",
    )


@router.post("/{sandbox_id}:{action}", include_in_schema=False)
async def unknown_action(call: Context) -> None:
    message = "this action is not offered; see /openapi.json"
    raise InvalidRequestError(message, field="action")
