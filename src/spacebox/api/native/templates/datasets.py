"""Routes for datasets."""

import posixpath
from datetime import datetime
from itertools import permutations
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Context, to_time
from spacebox.api.native import views
from spacebox.api.native.paging import Page, Paging
from spacebox.model import records
from spacebox.model.sandbox.spec import MAX_MOUNTS

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

# The guest's own, or the agent writes there.
_RESERVED_ROOTS = ("", "dev", "etc", "proc", "sys")
_PROGRAM_DIRECTORIES = ("/bin", "/lib", "/sbin", "/usr", "/usr/bin", "/usr/lib")
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_TAR = {"required": True, "content": {"application/octet-stream": _BYTES}}


def _mount_points(mounts: dict[str, str]) -> dict[str, str]:
    if not all(path.startswith("/") for path in mounts):
        raise ValueError("each key must be the absolute path at which its dataset is mounted")
    paths = [posixpath.normpath(path) for path in mounts]
    if any(path.split("/")[1] in _RESERVED_ROOTS for path in paths):
        raise ValueError("no dataset can be mounted at /, or in /dev, /etc, /proc or /sys")
    if hidden := next((path for path in paths if path in _PROGRAM_DIRECTORIES), None):
        raise ValueError(f"a dataset at {hidden} would hide the guest's programs")
    if any(f"{inner}/".startswith(f"{outer}/") for outer, inner in permutations(paths, 2)):
        raise ValueError("one dataset can't be mounted inside another")
    return dict(zip(paths, mounts.values(), strict=True))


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
