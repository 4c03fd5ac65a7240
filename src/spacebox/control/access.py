"""The way into a guest: it counts as use, and wakes the sandbox where its policy allows."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from spacebox.control.sandboxes import Sandboxes
from spacebox.model.errors import NotRunningError, UnavailableError, error_for
from spacebox.model.lifecycle import ASLEEP, ON_THE_WAY_UP, Action, State, not_running
from spacebox.model.lifetime import Use
from spacebox.model.node import Files, Interpreter, Ports, Processes
from spacebox.model.records import Sandbox

T = TypeVar("T")

READY_WAIT_SECONDS = 45


def will_wake(sandbox: Sandbox, use: Use) -> bool:
    wakes = sandbox.lifetime.idle.wakes_for(use) or sandbox.where.displaced
    return sandbox.state in ASLEEP and wakes


@dataclass(frozen=True)
class Access:
    sandboxes: Sandboxes

    async def files(self, organization_id: str, sandbox_id: str) -> Files:
        sandbox = await self.sandboxes.get(organization_id, sandbox_id)
        return await self._reach(sandbox, "access", self.sandboxes.node.files)

    async def processes(self, sandbox: Sandbox, use: Use = "access") -> Processes:
        return await self._reach(sandbox, use, self.sandboxes.node.processes)

    async def ports(self, sandbox: Sandbox) -> Ports:
        return await self._reach(sandbox, "access", self.sandboxes.node.ports)

    async def interpreter(self, sandbox: Sandbox, use: Use) -> Interpreter:
        return await self._reach(sandbox, use, self.sandboxes.node.interpreter)

    async def once_awake(self, sandbox: Sandbox, way_in: Callable[[str], Awaitable[T]]) -> T:
        """For a stream that is open already. It sleeps with the sandbox, and does not wake it."""
        while True:
            try:
                return await way_in(sandbox.id)
            except NotRunningError as error:
                if error.details["state"] not in ASLEEP:
                    raise
            await self.sandboxes.changes.eventually(
                sandbox.id,
                self._reader(sandbox),
                lambda now: now.state not in ASLEEP | ON_THE_WAY_UP,
            )
            await asyncio.sleep(0.01)  # The node may know of a change before the database does.

    async def _reach(self, sandbox: Sandbox, use: Use, way_in: Callable[[str], Awaitable[T]]) -> T:
        self.sandboxes.activity.note_use(sandbox.id, use)
        if sandbox.state is State.RUNNING:
            try:
                return await way_in(sandbox.id)
            except NotRunningError:
                sandbox = await self._reader(sandbox)()  # It fell asleep just now, or is moving.
                if not (sandbox.lifetime.idle.wakes_for(use) or sandbox.state in ON_THE_WAY_UP):
                    raise
        await self._until_running(sandbox, use)
        return await way_in(sandbox.id)

    async def _until_running(self, sandbox: Sandbox, use: Use) -> None:
        service, owner = self.sandboxes, sandbox.organization_id
        if will_wake(sandbox, use):
            waking = await service.act(owner, sandbox.id, Action.WAKE)
            if cause := (await service.operation(owner, waking.id, READY_WAIT_SECONDS)).error:
                raise error_for(cause["code"], cause["message"], cause["details"])
        sandbox = await service.changes.until(
            sandbox.id,
            self._reader(sandbox),
            lambda now: now.state not in ON_THE_WAY_UP,
            READY_WAIT_SECONDS,
        )
        if sandbox.state in ON_THE_WAY_UP:
            raise UnavailableError(f"the sandbox is still {sandbox.state}", reason="not_ready")
        if sandbox.state is not State.RUNNING:
            raise not_running(sandbox.id, sandbox.state, sandbox.failure)

    def _reader(self, sandbox: Sandbox) -> Callable[[], Awaitable[Sandbox]]:
        return partial(self.sandboxes.get, sandbox.organization_id, sandbox.id)
