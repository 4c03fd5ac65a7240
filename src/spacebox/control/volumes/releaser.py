"""Gets volumes released: for a request that waits for one, and for sandboxes that have died."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import attrs

from spacebox.control.operations.notifier import Notifier
from spacebox.control.operations.queue import OperationQueue
from spacebox.control.volumes.holds import ReleasePendingError, check_could_acquire
from spacebox.model.errors import ConflictError, NotFoundError
from spacebox.model.operations import Operation
from spacebox.model.sandbox.lifecycle import Action
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import operations, volumes

T = TypeVar("T")

WAIT_SECONDS = 60
_RECHECK_SECONDS = 1


@attrs.frozen(kw_only=True)
class Releaser:
    _database: Database
    _notifier: Notifier
    _operations: OperationQueue

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while it is refused for a holder that is about to let go."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                return await attempt()
            except ReleasePendingError as error:
                if time.monotonic() > deadline:
                    raise
                await self._wait_for(error.holder_id)

    async def wait_for_volumes(self, organization_id: str, sandbox_id: str) -> None:
        """For a stopped sandbox that is about to start. If it can't, its operation says why."""
        check = partial(self._database.read, check_could_acquire, organization_id, sandbox_id)
        with suppress(ConflictError, NotFoundError):
            await self.retrying(check)

    async def release_halted(self, retry_seconds: float) -> dict[str, Operation]:
        """Queue a release for each sandbox that has stopped or failed without one."""
        failed_before = time.time() - retry_seconds

        def accept(tx: Transaction) -> dict[str, Operation]:
            halted = volumes.idle_holders_without_memory(tx, failed_before)
            self._operations.run_after_commit(tx, halted)
            return {
                sandbox_id: operations.enqueue(tx, owner, sandbox_id, Action.RELEASE)
                for sandbox_id, owner in halted.items()
            }

        is_needed = await self._database.read(volumes.idle_holders_without_memory, failed_before)
        return await self._database.write(accept) if is_needed else {}

    async def _wait_for(self, holder: str) -> None:
        changed = self._notifier.next(holder)
        if release := (await self.release_halted(retry_seconds=0)).get(holder):
            await self._operations.outcome(release)
        elif await self._database.read(volumes.held_by, holder):
            await self._notifier.wait(changed, _RECHECK_SECONDS)
