"""Routes for templates, their releases and their tags."""

from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.native.paging import Page, Paging
from spacebox.api.native.sandboxes.lifetimes import AutoLifecycle
from spacebox.control.templates.service import Listing
from spacebox.model import records
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.sandbox import spec
from spacebox.model.templates import builds

router = APIRouter(tags=["templates"])

_ADMIN = "/admin/api/v1/templates"


class Defaults(fields.StrictBody):
    description: Annotated[fields.Text, Field(max_length=1024)] | None = None
    default_auto_lifecycle: AutoLifecycle | None = None
    network_policy: NetworkPolicy | None = None


class CreateTemplate(Defaults):
    name: fields.TemplateName


class NewTag(fields.StrictBody):
    tag: fields.Tag


class Pruned(BaseModel):
    releases_deleted: int
    cache_bytes_freed: int


class BaseSnapshot(BaseModel):
    vcpu: int
    memory_mib: int
    disk_mib: int
    snapshot_hash: str


class Variant(BaseModel):
    reference: str
    content_hash: str
    tags: list[str]
    runtime: str
    arch: str
    built_at: datetime
    artifact_size_bytes: int
    has_base_snapshot: bool
    base_snapshot_size_bytes: int | None = None
    snapshots: list[BaseSnapshot]
    resources: spec.Shape
    start_command: list[str] | None
    warning: str | None

    @classmethod
    def of(
        cls, name: str, row: records.TemplateRelease, release: builds.Release, runtime: str
    ) -> Self:
        tags = sorted(row.tags, key=lambda tag: tag != builds.LATEST)
        bases = release.base_snapshots.items()
        return cls(
            reference=f"{name}:{tags[0]}" if tags else f"{name}@{row.digest}",
            content_hash=row.digest,
            tags=tags,
            runtime=runtime,
            arch=release.arch,
            built_at=to_time(row.built_at),
            artifact_size_bytes=release.size_bytes,
            has_base_snapshot=bool(bases),
            snapshots=[BaseSnapshot(**vars(shape), snapshot_hash=key) for key, shape in bases],
            resources=row.shape,
            start_command=row.start_command,
            warning=row.warning,
        )


class Template(BaseModel):
    name: str
    description: str | None
    created_at: datetime
    updated_at: datetime
    variants: list[Variant]

    @classmethod
    def of(cls, listing: Listing, runtime: str) -> Self:
        template = listing.template
        return cls(
            name=template.name,
            description=template.description,
            created_at=to_time(template.created_at),
            updated_at=to_time(template.updated_at),
            variants=[Variant.of(template.name, *each, runtime) for each in listing.releases],
        )


async def _view(call: Call, name: str) -> Template:
    listing = await call.services.templates.get(call.organization_id, name)
    return Template.of(listing, call.services.templates.runtime)


async def _put(call: Call, name: str, body: Defaults, *, replacing: bool) -> Template:
    idle = body.default_auto_lifecycle.as_policy() if body.default_auto_lifecycle else None
    await call.services.templates.put(
        call.organization_id, name, body.description, body.network_policy, idle, replacing=replacing
    )
    return await _view(call, name)


@router.get("/v1/templates", operation_id="listTemplates")
async def list_templates(call: Context, window: Paging) -> Page[Template]:
    names = await call.services.templates.names(call.organization_id)
    page = window.page_of_all(names, lambda name: name.encode().hex())
    return Page(data=[await _view(call, each) for each in page.data], next_cursor=page.next_cursor)


@router.get("/v1/templates/{name}", operation_id="getTemplate")
async def get_template(name: str, call: Context) -> Template:
    return await _view(call, name)


@router.post(_ADMIN, status_code=201, operation_id="createTemplate")
async def create_template(body: CreateTemplate, call: Context) -> Template:
    return await _put(call, body.name, body, replacing=False)


@router.put(_ADMIN + "/{name}", operation_id="putTemplate")
async def put_template(name: fields.TemplateName, body: Defaults, call: Context) -> Template:
    """Creates it, or replaces its defaults."""
    return await _put(call, name, body, replacing=True)


@router.post(_ADMIN + ":prune", operation_id="pruneTemplates")
async def prune_templates(call: Context) -> Pruned:
    """Deletes the organization's untagged releases and its build cache."""
    count, freed = await call.services.templates.prune(call.organization_id)
    return Pruned(releases_deleted=count, cache_bytes_freed=freed)


@router.post(_ADMIN + "/{reference}/tags", operation_id="tagRelease")
async def tag_release(reference: fields.TemplateReference, body: NewTag, call: Context) -> Template:
    await call.services.templates.tag(call.organization_id, reference, body.tag)
    return await _view(call, builds.TemplateReference.parse(reference).name)


@router.delete(_ADMIN + "/{reference}", status_code=204, operation_id="deleteTemplate")
async def delete_template(reference: fields.TemplateReference, call: Context) -> None:
    """`name` is the whole template, `name:tag` that tag, and `name@digest` that release."""
    await call.services.templates.delete(call.organization_id, reference)
