"""The parts of operations that resize a sandbox, or give its volumes back."""

from contextlib import suppress
from typing import Any

import attrs

from spacebox.control.sandboxes import resizing
from spacebox.control.volumes import versions
from spacebox.model.errors import FailedPreconditionError, NotFoundError, SpaceboxError
from spacebox.model.node import Node
from spacebox.model.operations import Operation
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, State
from spacebox.store.database import Database
from spacebox.store.queries import sandboxes


@attrs.frozen(kw_only=True)
class DriveChanges:
    _database: Database
    _node: Node

    async def release(self, operation: Operation, sandbox: Sandbox, *, flush: bool) -> None:
        """Stop it and free its volumes, if it holds any. They are stored before this returns."""
        if all(each.private for each in sandbox.config.volumes):
            return
        if (release := await self._database.write(versions.begin_release, sandbox.id)) is None:
            return
        written = await self._node.release_volumes(sandbox.id, release, flush=flush)
        await self._database.write(versions.finish_release, operation, release, written)
        for volume_id in written:
            with suppress(SpaceboxError):  # The next release prunes them too.
                await self._node.prune_volume(volume_id, release.versions[volume_id])

    async def release_if_halted(self, operation: Operation) -> None:
        sandbox = await self._database.read(sandboxes.get, operation.sandbox_id)
        if sandbox and sandbox.state in WITHOUT_MEMORY:
            await self.release(operation, sandbox, flush=False)

    async def resize(self, sandbox_id: str, names: list[str]) -> dict[str, Any]:
        """Return when each of the named fields of its shape takes effect."""
        if (sandbox := await self._database.read(sandboxes.get, sandbox_id)) is None:
            raise NotFoundError("the sandbox was deleted", resource="sandbox")
        running_with = None
        try:
            # A sleeping sandbox's node is asked only whether its disk can grow.
            if sandbox.state is State.RUNNING or "disk_mib" in names:
                running_with = await self._node.resize(sandbox_id, sandbox.config)
        except FailedPreconditionError as error:
            if disk_mib := error.details.get("disk_mib"):
                await self._database.write(resizing.undo_disk, sandbox_id, int(disk_mib))
            raise
        return {name: resizing.takes_effect(sandbox, running_with, name) for name in names}
