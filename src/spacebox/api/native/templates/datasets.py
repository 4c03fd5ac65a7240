"""Routes for datasets."""

from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from spacebox.api.common import fields, mounts
from spacebox.api.common.context import Context, to_time
from spacebox.api.native import views
from spacebox.api.native.paging import Page, Paging
from spacebox.model import records
from spacebox.model.sandbox.spec import MAX_MOUNTS

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

_BYTES = {"schema": {"type": "string", "format": "binary"}}
_TAR = {"required": True, "content": {"application/octet-stream": _BYTES}}


def _mount_points(names: dict[str, str]) -> dict[str, str]:
    mounts.check_apart(paths := list(map(mounts.mount_point, names)))
    return dict(zip(paths, names.values(), strict=True))


Mounts = Annotated[
    dict[fields.GuestPath, fields.TemplateName],
    Field(max_length=MAX_MOUNTS),
    AfterValidator(_mount_points),
]


class Dataset(BaseModel):
    name: str
    size_bytes: int = Field(description="On disk, compressed.")
    created_at: datetime

    @classmethod
    def of(cls, dataset: records.Dataset) -> Self:
        created_at = to_time(dataset.created_at)
        return cls(name=dataset.name, size_bytes=dataset.size_bytes or 0, created_at=created_at)


@router.get("", operation_id="listDatasets")
async def list_datasets(call: Context, window: Paging) -> Page[Dataset]:
    found = sorted(await call.services.datasets.all(call.organization_id), key=lambda d: d.name)
    # A cursor holds no dot, and hex keeps the order.
    return window.page_of_all(list(map(Dataset.of, found)), lambda d: d.name.encode().hex())


@router.put("/{dataset}", operation_id="putDataset", openapi_extra={"requestBody": _TAR})
async def put_dataset(dataset: fields.TemplateName, call: Context) -> Dataset:
    """The body is a tar. Sandboxes that have an older dataset of this name keep that."""
    service = call.services.datasets
    return Dataset.of(await service.put(call.organization_id, dataset, call.request.stream()))


@router.get("/{dataset}", operation_id="getDataset")
async def get_dataset(dataset: fields.TemplateName, call: Context) -> Dataset:
    return Dataset.of(await call.services.datasets.get(call.organization_id, dataset))


@router.delete("/{dataset}", operation_id="deleteDataset")
async def delete_dataset(dataset: fields.TemplateName, call: Context) -> views.Ok:
    """Sandboxes and snapshots that have it keep it."""
    await call.services.datasets.delete(call.organization_id, dataset)
    return views.Ok()
