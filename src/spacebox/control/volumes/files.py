"""Reaches a volume's files. Only a guest may read its filesystem, so one always does.

That is the sandbox that is writing the volume, or else an internal one that lasts for one request.
Being a sandbox, that is placed, fenced and recovered like any other.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from weakref import WeakValueDictionary

import attrs

from spacebox.control.operations.queue import OperationQueue
from spacebox.control.ownership import owned_volume
from spacebox.control.sandboxes.access import Access
from spacebox.control.sandboxes.create import CreateRequest, SandboxCreator
from spacebox.control.sandboxes.keepalives import Keepalives
from spacebox.control.volumes import holds
from spacebox.model.errors import ConflictError, NotRunningError
from spacebox.model.node import Files
from spacebox.model.operations import Operation
from spacebox.model.sandbox.files import Download
from spacebox.model.sandbox.lifecycle import Action
from spacebox.model.sandbox.lifetime import Lifetime
from spacebox.model.sandbox.spec import SandboxConfig
from spacebox.model.templates.built_in import SEED
from spacebox.model.volumes import Holder, MountRequest
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import operations, volumes

_MOUNT_POINT = "/volume"
# For each organization, on each server. More requests wait their turn.
MAX_GUESTS = 4


@attrs.frozen(kw_only=True)
class VolumeFiles:
    _database: Database
    _creator: SandboxCreator
    _operations: OperationQueue
    _keepalives: Keepalives
    _access: Access
    _turns: WeakValueDictionary[str, asyncio.Semaphore] = attrs.field(
        init=False, factory=WeakValueDictionary
    )

    @asynccontextmanager
    async def open(self, organization_id: str, volume: str, *, write: bool) -> AsyncIterator[Files]:
        """What the body wrote is on disk by the time that this ends."""
        if writer := await self._database.read(_lasting_writer, organization_id, volume):
            try:
                files = await self._access.files(organization_id, writer.sandbox_id, writer.path)
            except NotRunningError as error:
                message = f"the volume is held by {writer.sandbox_id}, and {error.message}"
                raise ConflictError(
                    message, reason=holds.IN_USE, sandbox_id=writer.sandbox_id
                ) from None
            yield files
        else:
            mount = MountRequest(path=_MOUNT_POINT, mode="rw" if write else "ro", volume=volume)
            async with self.guest(organization_id, mount) as sandbox_id:
                yield await self._access.files(organization_id, sandbox_id, _MOUNT_POINT)

    async def download(
        self, organization_id: str, volume: str, download: Download
    ) -> AsyncGenerator[bytes, None]:
        async with (
            self.open(organization_id, volume, write=False) as files,
            aclosing(files.download(download)) as pieces,
        ):
            async for piece in pieces:
                yield piece

    @asynccontextmanager
    async def guest(self, organization_id: str, *mounts: MountRequest) -> AsyncIterator[str]:
        """Run an internal sandbox. It is ephemeral, so it goes even if this server dies."""
        request = CreateRequest(
            config=SandboxConfig(template=SEED, ephemeral=True, internal=True),
            volumes=mounts,
            lifetime=lambda _: Lifetime(),
        )
        async with self._turns.setdefault(organization_id, asyncio.Semaphore(MAX_GUESTS)):
            create = await self._creator.create(organization_id, request, None)
            with self._keepalives.hold(create.sandbox_id):
                try:
                    await self._operations.outcome(create)
                    yield create.sandbox_id
                finally:
                    delete = await asyncio.shield(self._delete(create))
            await self._operations.outcome(delete)

    async def _delete(self, create: Operation) -> Operation:
        owner, sandbox_id = create.organization_id, create.sandbox_id
        return await self._operations.accept(
            lambda tx: operations.enqueue(tx, owner, sandbox_id, Action.DELETE), None
        )


def _lasting_writer(tx: Transaction, organization_id: str, reference: str) -> Holder | None:
    found = volumes.holders(tx, owned_volume(tx, organization_id, reference).id, only_writer=True)
    return next((each for each in found if not holds.is_leaving(tx, each)), None)
