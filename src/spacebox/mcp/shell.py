"""Runs a command, to its end or in the background."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from mcp.types import CallToolResult

from spacebox import AsyncProcess, OutputLostError, SpaceboxError
from spacebox.client.process import deadline_in
from spacebox.mcp.replies import labelled, reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import Capture, new_path

_KILL_SECONDS = 5
# Models write bash, but an image need not have it.
_RUN_IN_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'
_IN_BACKGROUND = f'{{ echo $$ >&3; exec 3>&-; {_RUN_IN_BASH_OR_SH}; }} 3>&1 >"$2" 2>&1'
_ENDINGS = {
    "timeout": "It was killed after {timeout:g} s. Give it a longer timeout, or set background.",
    "oom": "It was killed because the sandbox ran out of memory. Use less: only the person who "
    "started this server can give more, with --memory.",
    "signaled": "It was ended by a signal.",
}


async def run(
    workspace: Workspace, command: str, cwd: str | None, timeout: float
) -> CallToolResult:
    argv = ["sh", "-c", _RUN_IN_BASH_OR_SH, "sh", command]
    streams = {"stdout": Capture(), "stderr": Capture()}
    process = await workspace.box.start(argv, cwd=cwd, timeout=timeout)
    process.deadline = deadline_in(timeout)
    async with _killed_if_cancelled(process):
        complete = await _collect(process, streams)
        result = await process.wait()
    ending = _ENDINGS.get(result.reason, "").format(timeout=timeout)
    return reply(
        f"Exit code {result.exit_code}. {ending}".strip(),
        "" if complete else "Part of the output was lost before it could be read.",
        *[labelled(name, await workspace.saved.truncate(each)) for name, each in streams.items()],
        await workspace.denials.report(),
        failed=result.exit_code != 0,
    )


async def start(workspace: Workspace, command: str, cwd: str | None) -> CallToolResult:
    log = new_path("log")
    process = await workspace.box.start(["sh", "-c", _IN_BACKGROUND, "sh", command, log], cwd=cwd)
    async with _killed_if_cancelled(process), aclosing(aiter(process)) as outputs:
        first = await anext(outputs, None)
    first_output = first.text.strip() if first else ""
    if not first_output.isdigit():
        return reply(
            "It could not be started.",
            await workspace.saved.truncate_text(first_output),
            failed=True,
        )
    return reply(
        f"Started in the background. Its output goes to {log}: read that to see whether it is up. "
        f"To stop it, run: kill -- -{first_output}"
    )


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
