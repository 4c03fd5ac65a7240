"""Runs each tool call with a sandbox, a deadline, clean cancellation and readable errors."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult

from spacebox import SpaceboxError
from spacebox.mcp.sandbox_provider import SandboxProvider, Workspace
from spacebox.mcp.truncate import shortened

Work = Callable[[Workspace], Awaitable[CallToolResult]]

_MAX_CALLS = 16
_OWNER_ADVICE = (
    "\nThis tool has run_command's permissions, and what run_code writes is root's. "
    "Use `sudo chown` or `sudo chmod` in run_command first."
)


class Calls:
    def __init__(self, provider: SandboxProvider) -> None:
        self._provider = provider
        # Maps each running call to whether it may be cancelled.
        self._running: dict[asyncio.Task[CallToolResult], bool] = {}
        self._closed = False

    async def make(self, work: Work, seconds: float, *, cancellable: bool = True) -> CallToolResult:
        if self._closed:
            raise ToolError("This server is shutting down.")
        if len(self._running) >= _MAX_CALLS:
            raise ToolError(f"{_MAX_CALLS} calls are under way already. Wait for one to end.")
        # The MCP SDK cancels every await of a cancelled call. A task of our own is cancelled just
        # once, and so can still kill its command.
        task = asyncio.create_task(self._run(work, seconds))
        self._running[task] = cancellable
        task.add_done_callback(self._running.pop)
        try:
            return await asyncio.shield(task)
        finally:
            self._cancel(task)

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            self._cancel(task)
        await asyncio.gather(*self._running, return_exceptions=True)

    def _cancel(self, task: asyncio.Task[CallToolResult]) -> None:
        if self._running.get(task) and not task.cancelling():
            task.cancel()

    async def _run(self, work: Work, seconds: float) -> CallToolResult:
        workspace = None
        try:
            workspace = await self._provider.workspace()
            async with asyncio.timeout(seconds):
                return await work(workspace)
        except TimeoutError:
            raise ToolError(f"The sandbox gave no answer within {seconds:g} s.") from None
        except SpaceboxError as error:
            if workspace:
                with suppress(SpaceboxError):  # A lost sandbox is the better explanation.
                    await self._provider.check_alive(workspace)
            advice = _OWNER_ADVICE if error.details.get("errno") == "EACCES" else ""
            raise ToolError(shortened(error.message) + advice) from error
