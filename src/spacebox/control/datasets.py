"""An organization's datasets. A sandbox keeps the one that it was created with."""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import replace

import attrs

from spacebox.control.accounts import quotas
from spacebox.control.accounts.storage_meter import StorageMeter
from spacebox.control.ownership import owned_dataset
from spacebox.control.templates.service import Templates
from spacebox.model.errors import FailedPreconditionError, RateLimitedError, UnavailableError
from spacebox.model.node import Builder
from spacebox.model.records import Dataset
from spacebox.model.templates.builds import DATASET
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import audit, datasets, deletions, usage

MAX_DATASETS = 1000
MAX_UPLOADS = 4


@attrs.frozen(kw_only=True)
class Datasets:
    _database: Database
    _builder: Builder
    _meter: StorageMeter
    # It stores and collects datasets' files along with templates' releases.
    _templates: Templates
    _uploading: Counter[str] = attrs.field(init=False, factory=Counter)

    async def put(self, organization_id: str, name: str, tar: AsyncIterable[bytes]) -> Dataset:
        """Store a dataset. It replaces the one of that name only once it is complete."""
        if self._uploading[organization_id] >= MAX_UPLOADS:
            raise RateLimitedError(f"{MAX_UPLOADS} datasets are being uploaded already")
        draft = Dataset(DATASET + secrets.token_hex(16), organization_id, name, time.time())
        self._uploading[organization_id] += 1
        try:
            freed = await self._database.write(_begin, draft)
            quota = await self._meter.quota_mib(organization_id)
            async with self._meter.upload(organization_id, tar, freed) as counted:
                size = await self._builder.put_dataset(draft.key, counted, quota)
            await self._database.write(_finish, whole := replace(draft, size_bytes=size))
        finally:
            self._uploading.subtract([organization_id])
            await self._database.write(datasets.delete_draft, draft.key)
            await self._templates.collect()
        return whole

    async def discard_unfinished_uploads(self) -> None:
        """Discard uploads that were cut off. Call this only while a single server starts."""
        for prune in (datasets.prune, usage.prune_uploads):
            await self._database.write_unsynced(prune, time.time())

    async def get(self, organization_id: str, name: str) -> Dataset:
        return await self._database.read(owned_dataset, organization_id, name)

    async def all(self, organization_id: str) -> list[Dataset]:
        return await self._database.read(datasets.ready, organization_id)

    async def delete(self, organization_id: str, name: str) -> None:
        def change(tx: Transaction) -> None:
            datasets.delete(tx, owned_dataset(tx, organization_id, name).key)
            audit.record(tx, organization_id, "dataset.delete", name)

        await self._database.write(change)
        await self._templates.collect()


def _begin(tx: Transaction, draft: Dataset) -> int:
    """Returns the bytes that it will free, by taking another's place."""
    owner = draft.organization_id
    by_name = {each.name: each for each in datasets.ready(tx, owner)}
    if (older := by_name.get(draft.name)) is None and len(by_name) >= MAX_DATASETS:
        raise FailedPreconditionError(f"there are {MAX_DATASETS} datasets already")
    freed = 0
    if older and older.key not in deletions.in_use(tx, owner):
        freed = older.size_bytes or 0
    quotas.check_storage(tx, owner, freed_bytes=freed)
    datasets.insert(tx, draft)
    return freed


def _finish(tx: Transaction, whole: Dataset) -> None:
    if not datasets.take_draft(tx, whole.key):
        raise UnavailableError("the upload took more than a day, and was given up")
    for older in datasets.ready(tx, whole.organization_id, name=whole.name):
        datasets.delete(tx, older.key)
    quotas.check_storage(tx, whole.organization_id, whole.size_bytes or 0)
    datasets.insert(tx, whole)
    audit.record(tx, whole.organization_id, "dataset.put", whole.name, bytes=whole.size_bytes)
