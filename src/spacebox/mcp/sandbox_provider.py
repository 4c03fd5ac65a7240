"""The one sandbox that the tools reach: made when first needed, and replaced when lost."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from mcp.server.mcpserver.exceptions import ToolError

from spacebox import AsyncSandbox, NotFoundError, SpaceboxError
from spacebox.mcp.denials import Denials
from spacebox.mcp.snapshots import Snapshots
from spacebox.mcp.truncate import SavedOutput

# Many clients give up on a call after a minute, and a template's first build takes longer.
_CREATE_WAIT_SECONDS = 45


class Workspace:
    """A sandbox, and all that we remember of it."""

    def __init__(self, box: AsyncSandbox, *, owned: bool) -> None:
        self.box = box
        self.snapshots = Snapshots(box)
        self.saved = SavedOutput(box)
        self.denials = Denials(box, owned=owned)


class SandboxProvider:
    """A sandbox that is not `owned` was there before us, and is never deleted or replaced."""

    def __init__(
        self, obtain: Callable[[], Coroutine[Any, Any, AsyncSandbox]], *, owned: bool
    ) -> None:
        self._obtain = obtain
        self._owned = owned
        self._arriving: asyncio.Task[None] | None = None
        self._current: Workspace | None = None

    async def workspace(self) -> Workspace:
        """With its sandbox running. Raises ToolError if the model must learn something first."""
        if self._current is None:
            await self._await_arrival()
        if (workspace := self._current) is None:
            raise ToolError("The sandbox was lost as it started. Call again for a new one.")
        await self.check_alive(workspace)
        state = workspace.box.info.state
        if state in ("failed", "stopped", "stopping"):
            await workspace.box.boot()
            raise ToolError(
                "The sandbox had stopped, and has been started again. Its files are there, but its "
                "processes and variables are gone. This call was not carried out: make it again."
            )
        # The call itself wakes what the server put to sleep. Only a sandbox of our own is woken
        # whoever did that, and not if it was paused for a full disk.
        if state != "running" and self._owned and not workspace.box.info.failure_message:
            await workspace.box.wake()
        return workspace

    async def check_alive(self, workspace: Workspace) -> None:
        try:
            state = (await workspace.box.refresh()).state
        except NotFoundError:
            state = "deleted"
        if state in ("deleting", "deleted"):
            fate = "was deleted"
        elif state == "failed" and self._owned:
            fate = "has died"
        else:
            return
        if not self._owned:
            raise ToolError(
                f"The sandbox {fate}. Only the person who started this server can give you "
                "another, by starting it with a different --sandbox, or with none."
            )
        if self._current is workspace:
            with suppress(SpaceboxError):
                await self._discard(workspace)
            if self._current is workspace:  # Another call may have replaced it meanwhile.
                self._current = None
        raise ToolError(
            f"The sandbox {fate}, and its files, processes, variables and snapshots are gone. "
            "This call was not completed. Your next call gets a new, empty sandbox."
        )

    async def close(self) -> None:
        if self._arriving:
            self._arriving.cancel()  # Nobody will hold what it makes, so the server deletes that.
        if self._current:
            await self._discard(self._current)

    async def _await_arrival(self) -> None:
        # A task of its own, which goes on when a caller gives up.
        if self._arriving is None or (self._arriving.done() and not self._arriving.exception()):
            self._arriving = asyncio.create_task(self._arrive())
        arriving = self._arriving
        await asyncio.wait([arriving], timeout=_CREATE_WAIT_SECONDS)
        if not arriving.done():
            raise ToolError(
                "The sandbox is still being prepared: a template's first use takes minutes. "
                "This call was not carried out. Make it again to go on waiting."
            )
        if self._arriving is arriving:
            self._arriving = None
        try:
            arriving.result()
        except SpaceboxError as error:
            raise ToolError(
                f"There is no sandbox: {error.message}\nNo argument of yours causes this. If it "
                "happens again, tell the person who started this server."
            ) from error

    async def _arrive(self) -> None:
        workspace = Workspace(await self._obtain(), owned=self._owned)
        if not self._owned:
            await workspace.denials.skip_earlier()
        self._current = workspace

    async def _discard(self, workspace: Workspace) -> None:
        try:
            # First, in case we are killed: an ephemeral sandbox goes by itself, and they don't.
            await workspace.snapshots.delete_all()
        finally:
            if self._owned:
                await workspace.box.delete()
