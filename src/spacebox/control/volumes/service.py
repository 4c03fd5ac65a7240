"""Creates, clones, resizes and deletes an organization's volumes.

A new volume is only a row. The node that first mounts it makes its filesystem, and the first that
mounts it writable after a resize grows that.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import attrs
import structlog

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.operations.queue import OperationQueue, accept_once, enqueue_operation
from spacebox.control.ownership import owned_sandbox, owned_volume
from spacebox.control.volumes import holds
from spacebox.control.volumes.files import VolumeFiles
from spacebox.control.volumes.releaser import WAIT_SECONDS, Releaser
from spacebox.model.errors import (
    ConflictError,
    FailedPreconditionError,
    InvalidRequestError,
    NotFoundError,
    OperationFailedError,
    SpaceboxError,
)
from spacebox.model.ids import new_uuid
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey, Operation, UpdateArguments
from spacebox.model.sandbox.lifecycle import Action
from spacebox.model.sandbox.spec import MIB
from spacebox.model.volumes import Holder, MountRequest, Volume
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import audit, operations, volumes
from spacebox.util.redaction import loggable
from spacebox.util.tasks import periodic

log = structlog.get_logger()

MAX_VOLUMES = 10_000
_SWEEP_SECONDS = 5
_RELEASE_RETRY_SECONDS = 300
_CLONE_CHECK_SECONDS = 0.5
# A clone that nothing has begun to copy by then has lost its request.
_CLONE_START_SECONDS = 10 * WAIT_SECONDS
_SANDBOXES_NAMED = 5


class HeldVolume(NamedTuple):
    volume: Volume
    holders: list[Holder]


@attrs.frozen(kw_only=True)
class Volumes:
    _database: Database
    _node: Node
    _settings: Settings
    _operations: OperationQueue
    _releaser: Releaser
    _files: VolumeFiles

    async def create(
        self,
        organization_id: str,
        name: str | None,
        size_mib: int | None,
        key: IdempotencyKey | None,
    ) -> Operation:
        volume = _new(organization_id, name, size_mib or self._settings.default_volume_mib)
        return await self._database.write(accept_once, partial(_insert, volume=volume), key)

    async def clone(
        self,
        organization_id: str,
        source: str,
        name: str | None,
        size_mib: int | None,
        key: IdempotencyKey | None,
    ) -> Operation:
        """Returns once the clone has its own copy of the files."""
        draft = _new(organization_id, name, 0)

        def accept(tx: Transaction) -> Operation:
            original = owned_volume(tx, organization_id, source)
            _check_no_smaller(original, size := size_mib or original.size_mib)
            holds.check_free(tx, original, to_write=False)
            return _insert(
                tx, replace(draft, size_mib=size, state="creating"), source=original.name
            )

        operation = await self._releaser.retrying(
            lambda: self._database.write(accept_once, accept, key)
        )
        if operation.target_id == draft.id:
            await self._copy(source, draft)
        while True:
            clone, _ = await self.get(organization_id, operation.target_id)
            if clone.state != "creating":  # A repeated request finds the first one's under way.
                break
            await asyncio.sleep(_CLONE_CHECK_SECONDS)
        if not clone.exists:
            raise OperationFailedError("the clone could not be made; try again")
        return operation

    async def resize(
        self, organization_id: str, reference: str, size_mib: int, key: IdempotencyKey | None
    ) -> Operation:
        """Returns once a running writer has the new size."""
        updates: dict[str, Operation] = {}

        def accept(tx: Transaction) -> Operation:
            volume = owned_volume(tx, organization_id, reference)
            _check_no_smaller(volume, size_mib)
            if more := size_mib - volume.size_mib:
                quotas.check_storage(tx, organization_id, more * MIB)
            volumes.change(tx, volume.id, size_mib=size_mib)
            audit.record(tx, organization_id, "volume.resize", volume.name, size_mib=size_mib)
            operation = operations.record_done(tx, organization_id, volume.id, Action.RESIZE_VOLUME)
            for writer in volumes.holders(tx, volume.id, only_writer=True):
                if not holds.is_leaving(tx, writer):
                    updates[operation.id] = self._grow_in_writer(
                        tx, writer, replace(volume, size_mib=size_mib)
                    )
            return operation

        operation = await self._database.write(accept_once, accept, key)
        if update := updates.get(operation.id):
            await self._operations.outcome(update)
        return operation

    async def delete(
        self, organization_id: str, reference: str, key: IdempotencyKey | None
    ) -> Operation:
        def accept(tx: Transaction) -> Operation:
            volume = owned_volume(tx, organization_id, reference)
            holds.check_free(tx, volume, to_write=True)
            if users := volumes.mounted_by(tx, volume):
                names = ", ".join(users[:_SANDBOXES_NAMED])
                raise ConflictError(
                    f"the volume {volume.name} is mounted by stopped sandboxes, which could not "
                    f"start again without it; delete them first: {names}",
                    reason=holds.IN_USE,
                    sandbox_id=users[0],
                )
            _mark_deleted(tx, volume)
            return operations.record_done(tx, organization_id, volume.id, Action.DELETE_VOLUME)

        operation = await self._releaser.retrying(
            lambda: self._database.write(accept_once, accept, key)
        )
        await self._erase(operation.target_id)
        return operation

    async def get(self, organization_id: str, reference: str) -> HeldVolume:
        def read(tx: Transaction) -> HeldVolume:
            volume = owned_volume(tx, organization_id, reference, deleted=True)
            return HeldVolume(volume, volumes.holders(tx, volume.id))

        return await self._database.read(read)

    async def owner_of(self, volume_id: str) -> str:
        """For a caller who has shown the volume's token."""
        if volume := await self._database.read(volumes.get, volume_id):
            return volume.organization_id
        raise NotFoundError("there is no such volume", resource="volume")

    async def page(self, organization_id: str, after: str | None, limit: int) -> list[HeldVolume]:
        def read(tx: Transaction) -> list[HeldVolume]:
            found = volumes.page(tx, organization_id, after, limit)
            return [HeldVolume(volume, volumes.holders(tx, volume.id)) for volume in found]

        return await self._database.read(read)

    async def run(self) -> None:
        await periodic(_SWEEP_SECONDS, self._sweep, first=0, warning="could not tidy up volumes")

    async def _sweep(self) -> None:
        await self._releaser.release_halted(_RELEASE_RETRY_SECONDS)
        for volume in await self._database.read(volumes.in_state, "creating", "deleting"):
            if volume.state == "deleting":
                await self._erase(volume.id)
            elif volume.created_at < time.time() - _CLONE_START_SECONDS:
                await self._database.write(_give_up_clone, volume.id)

    async def _erase(self, volume_id: str) -> None:
        try:
            await self._node.delete_volume(volume_id)
        except (SpaceboxError, OSError) as error:  # The next sweep tries again.
            log.warning("could not delete a volume", volume_id=volume_id, why=loggable(error))
        else:
            await self._database.write_unsynced(volumes.change, volume_id, state="deleted")

    async def _copy(self, source: str, clone: Volume) -> None:
        try:
            original, _ = await self.get(clone.organization_id, source)
            async with self._files.guest(
                clone.organization_id,
                MountRequest(path="/source", mode="ro", volume=original.id),
                MountRequest(path="/clone", volume=clone.id, copy_of=original.id),
            ):
                pass
        except SpaceboxError:
            await self._releaser.retrying(lambda: self._database.write(_discard_clone, clone.id))
            raise

    def _grow_in_writer(self, tx: Transaction, writer: Holder, volume: Volume) -> Operation:
        owner = volume.organization_id
        sandbox = owned_sandbox(tx, owner, writer.sandbox_id)
        mounts = (each for each in sandbox.config.volumes if each.volume_id == volume.id)
        holds.set_mounts(tx, sandbox, tuple(replace(e, size_mib=volume.size_mib) for e in mounts))
        self._operations.run_after_commit(tx, [sandbox.id])
        return enqueue_operation(tx, owner, sandbox.id, Action.UPDATE, UpdateArguments(resized=[]))


def _new(organization_id: str, name: str | None, size_mib: int) -> Volume:
    volume_id = new_uuid()
    return Volume(
        id=volume_id,
        organization_id=organization_id,
        name=name or volume_id,
        size_mib=size_mib,
        created_at=time.time(),
    )


def _insert(tx: Transaction, volume: Volume, source: str | None = None) -> Operation:
    owner = volume.organization_id
    if volumes.named(tx, owner, volume.name):
        message = f"there is a volume {volume.name} already; choose another name, or delete that"
        raise ConflictError(message, field="name", reason="name_taken")
    if volumes.count(tx, owner) >= MAX_VOLUMES:
        message = f"the organization has its limit of {MAX_VOLUMES} volumes; delete one"
        raise FailedPreconditionError(message, resource="volume")
    quotas.check_storage(tx, owner, volume.size_mib * MIB)
    volumes.insert(tx, volume)
    details: dict[str, Any] = {
        "volume_id": volume.id,
        "size_mib": volume.size_mib,
        "source": source,
    }
    audit.record(tx, owner, "volume.create", volume.name, **details)
    return operations.record_done(tx, owner, volume.id, Action.CREATE_VOLUME)


def _check_no_smaller(volume: Volume, size_mib: int) -> None:
    if size_mib < volume.size_mib:
        message = f"the volume {volume.name} has {volume.size_mib} MiB, and a volume can't shrink"
        raise InvalidRequestError(message, field="size_mib")


def _mark_deleted(tx: Transaction, volume: Volume) -> None:
    volumes.change(tx, volume.id, state="deleting", deleted_at=time.time())
    audit.record(tx, volume.organization_id, "volume.delete", volume.name, volume_id=volume.id)


def _discard_clone(tx: Transaction, volume_id: str) -> None:
    if (volume := volumes.get(tx, volume_id)) and volume.exists:
        holds.check_free(tx, volume, to_write=True)
        _mark_deleted(tx, volume)


def _give_up_clone(tx: Transaction, volume_id: str) -> None:
    volume = volumes.get(tx, volume_id)
    if volume and volume.state == "creating" and not volumes.holders(tx, volume_id):
        _mark_deleted(tx, volume)
