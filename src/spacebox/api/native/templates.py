"""Routes for seeing templates."""

from datetime import datetime
from typing import Self

from fastapi import APIRouter
from pydantic import BaseModel

from spacebox.api.native.context import Call, Context, to_time
from spacebox.api.native.paging import Page, Paging
from spacebox.model import values
from spacebox.model.errors import NotFoundError

router = APIRouter(prefix="/v1/templates", tags=["templates"])


class BaseSnapshot(BaseModel):
    vcpu: int
    memory_mib: int
    disk_mib: int
    snapshot_hash: str


class Variant(BaseModel):
    reference: str
    content_hash: str
    runtime: str
    arch: str
    built_at: datetime
    artifact_size_bytes: int
    has_base_snapshot: bool
    base_snapshot_size_bytes: int | None = None
    snapshots: list[BaseSnapshot]
    resources: values.Shape


class Template(BaseModel):
    name: str
    description: str
    created_at: datetime
    updated_at: datetime
    variants: list[Variant]

    @classmethod
    def of(cls, template: values.Template, runtime: str, default_shape: values.Shape) -> Self:
        built = to_time(template.built_at)
        bases = template.base_snapshots.items()
        variant = Variant(
            reference=f"{template.name}:latest",
            content_hash=template.digest,
            runtime=runtime,
            arch=template.arch,
            built_at=built,
            artifact_size_bytes=template.size_bytes,
            has_base_snapshot=bool(bases),
            snapshots=[BaseSnapshot(**vars(shape), snapshot_hash=key) for key, shape in bases],
            resources=default_shape,
        )
        return cls(
            name=template.name,
            description=template.description,
            created_at=built,
            updated_at=built,
            variants=[variant],
        )


async def _all(call: Call) -> list[Template]:
    node, shape = call.services.node, call.services.sandboxes.settings.default_shape
    found = sorted(await node.templates(), key=lambda template: template.name)
    return [Template.of(template, node.info.runtime, shape) for template in found]


@router.get("", operation_id="listTemplates")
async def list_templates(call: Context, window: Paging) -> Page[Template]:
    return window.page_of_all(await _all(call), lambda template: template.name.encode().hex())


@router.get("/{name}", operation_id="getTemplate")
async def get_template(name: str, call: Context) -> Template:
    for template in await _all(call):
        if template.name == name:
            return template
    raise NotFoundError("there is no such template", resource="template")
