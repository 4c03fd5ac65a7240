"""Runs a command to its end, in the workspace's shell."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from mcp.types import CallToolResult

from spacebox import AsyncProcess, OutputLostError, SpaceboxError
from spacebox.client.commands.process import deadline_in
from spacebox.mcp.replies import reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import Capture

_KILL_SECONDS = 5
_ENDINGS = {
    "timeout": "It was killed after {timeout:g} s. Give it a longer timeout, or set background. "
    "The shell is as it was before this command.",
    "oom": "It was killed because the sandbox ran out of memory. Use less: only the person who "
    "started this server can give more, with --memory.",
    "signaled": "It was ended by a signal.",
}


async def run(
    workspace: Workspace, command: str, cwd: str | None, timeout: float
) -> CallToolResult:
    streams = {"stdout": Capture(), "stderr": Capture()}
    process = await workspace.shell.start(command, cwd=cwd, timeout=timeout, keep_changes=True)
    process.deadline = deadline_in(timeout)
    async with _killed_if_cancelled(process):
        complete = await _collect(process, streams)
        result = await process.wait()
    return reply(
        describe_exit(result.exit_code, result.reason, timeout),
        "" if complete else "Part of the output was lost before it could be read.",
        *await workspace.saved.sections(streams),
        await workspace.denials.report(),
        failed=result.exit_code != 0,
    )


def describe_exit(code: int, reason: str, timeout: float = 0) -> str:
    return f"Exit code {code}. {_ENDINGS.get(reason, '').format(timeout=timeout)}".strip()


@asynccontextmanager
async def _killed_if_cancelled(process: AsyncProcess) -> AsyncIterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        with suppress(SpaceboxError, TimeoutError):
            async with asyncio.timeout(_KILL_SECONDS):
                await process.kill()
        raise


async def _collect(process: AsyncProcess, streams: dict[str, Capture]) -> bool:
    """Capture the process's output, and return whether all of it was received."""
    process.lossless, complete = True, True
    while True:
        try:
            async with aclosing(aiter(process)) as outputs:
                async for output in outputs:
                    streams[output.stream].add(output.data)
            return complete
        except OutputLostError:
            complete = False
