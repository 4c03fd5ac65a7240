"""The tools as a model sees them. A method's docstring is its tool's description."""

import inspect
from typing import Annotated, Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, Tool, ToolAnnotations
from pydantic import Field

from spacebox.mcp import files, interpreter, shell
from spacebox.mcp.calls import Calls
from spacebox.mcp.replies import reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import shortened

INSTRUCTIONS = (
    "These tools work in one Linux virtual machine, the sandbox, apart from the user's computer. "
    "Its files and processes last from call to call, but don't count on them after this session. "
    "It reaches only the hosts that the person who started this server allows, which may be none."
)

# Many clients give up on a call after a minute.
_DEFAULT_SECONDS = 50
# Extra time after a command's own timeout, to kill it and save its output.
_GRACE_SECONDS = 60
_SNAPSHOT_SECONDS = 600
_MAX_WRITE_CHARACTERS = 2_000_000

Timeout = Annotated[float, Field(gt=0, le=3600, description="In seconds.")]
Path = Annotated[
    str,
    Field(
        min_length=1,
        max_length=4096,
        description="In the sandbox: absolute, or relative to where commands start. No ~.",
    ),
]
SnapshotName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9._-]{1,48}$", description="Such as before-upgrade.")
]


class StrictServer(MCPServer):
    """Rejects unknown arguments. If ignored, a write with mode="append" would replace the file."""

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = tool.input_schema | {"additionalProperties": False}
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := sorted(arguments.keys() - known.keys())):
                raise ToolError(
                    f"{name} has no argument {shortened(', '.join(unknown))}, so it was not "
                    f"carried out. It takes {', '.join(known)}."
                )
        return await super().call_tool(name, arguments, context)


class Tools:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def add_to(self, server: MCPServer) -> None:
        reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
        changes = ToolAnnotations(
            read_only_hint=False, destructive_hint=True, open_world_hint=False
        )
        runs = changes.model_copy(update={"open_world_hint": True})
        for tool, title, annotations in (
            (self.run_command, "Run a command", runs),
            (self.run_code, "Run code", runs),
            (self.read_file, "Read a file", reads),
            (self.write_file, "Write a file", changes),
            (self.list_files, "List files", reads),
            (self.snapshot, "Take a snapshot", changes),
            (self.rollback, "Roll back", changes),
        ):
            server.add_tool(
                tool, title=title, description=inspect.getdoc(tool), annotations=annotations
            )

    async def run_command(
        self,
        command: Annotated[str, Field(min_length=1, max_length=100_000)],
        cwd: Path | None = None,
        timeout: Timeout = _DEFAULT_SECONDS,
        background: bool = False,
    ) -> CallToolResult:
        """Run a shell command in the sandbox, and get its exit code, stdout and stderr.

        Each call has a new shell (bash, if there is one) with no stdin, so cd and export don't
        carry over. At the timeout the command and its children are killed. Long output is cut to
        its start and end, and saved in a file that the reply names.

        For a server or a long job, set background: the call returns at once with the path of a
        log, and the command runs on with no timeout.
        """
        if background:
            return await self._calls.make(lambda w: shell.start(w, command, cwd), _DEFAULT_SECONDS)
        return await self._calls.make(
            lambda w: shell.run(w, command, cwd, timeout), timeout + _GRACE_SECONDS
        )

    async def run_code(
        self,
        code: Annotated[str, Field(max_length=250_000)],
        language: Literal["python", "bash"] = "python",
        timeout: Timeout = _DEFAULT_SECONDS,
    ) -> CallToolResult:
        """Run code in the sandbox's Jupyter kernel, as a cell of a notebook.

        Variables and imports last between calls. You get what it prints, the value of its last
        expression, its traceback if it fails, and its plots as images. At the timeout it is
        interrupted, and the variables stay. It sees the same files as the other tools.
        """
        return await self._calls.make(
            lambda w: interpreter.run(w, code, language, timeout), timeout + _GRACE_SECONDS
        )

    async def read_file(
        self,
        path: Path,
        offset: Annotated[int, Field(ge=0, description="The byte to start at.")] = 0,
        limit: Annotated[
            int, Field(ge=4, le=files.PAGE_BYTES, description="The most bytes of text to return.")
        ] = files.PAGE_BYTES,
    ) -> CallToolResult:
        """Read a text file of the sandbox, or look at a picture (PNG, JPEG, GIF or WebP).

        If the file goes on, the reply ends with the offset of the next part. Other binary files
        are described, not shown.
        """
        return await self._calls.make(
            lambda w: files.read(w.box, path, offset, limit), _DEFAULT_SECONDS
        )

    async def write_file(
        self,
        path: Path,
        content: Annotated[str, Field(max_length=_MAX_WRITE_CHARACTERS)],
        append: bool = False,
    ) -> CallToolResult:
        """Write text to a file of the sandbox, in UTF-8, and make the directories on the way.

        It replaces what the file held, unless you set append.
        """

        async def write(workspace: Workspace) -> CallToolResult:
            count = await workspace.box.files.write(path, content, append=append)
            return reply(f"{'Appended' if append else 'Wrote'} {count} bytes to {path}.")

        return await self._calls.make(write, _DEFAULT_SECONDS)

    async def list_files(
        self,
        path: Path = ".",
        depth: Annotated[int, Field(ge=1, le=10, description="Levels to go down.")] = 1,
    ) -> CallToolResult:
        """List a directory of the sandbox, with hidden files and sizes. A directory ends in /."""
        return await self._calls.make(lambda w: files.listing(w, path, depth), _DEFAULT_SECONDS)

    async def snapshot(self, name: SnapshotName) -> CallToolResult:
        """Save the whole sandbox, with its files, running processes and variables, for rollback.

        Take one before a step that may break something. It replaces any snapshot of that name.
        """

        async def take(workspace: Workspace) -> CallToolResult:
            await workspace.snapshots.take(name)
            return reply(f"Saved as {name!r}. {workspace.snapshots.listing}")

        # The server would finish a cancelled snapshot, and we would not know to delete it.
        return await self._calls.make(take, _SNAPSHOT_SECONDS, cancellable=False)

    async def rollback(self, name: SnapshotName) -> CallToolResult:
        """Put the sandbox back as it was at a snapshot: files, running processes and variables.

        All that happened in it since is lost, but every snapshot stays. What was sent over the
        network is not undone.
        """

        async def roll_back(workspace: Workspace) -> CallToolResult:
            await workspace.snapshots.roll_back(name)
            return reply(f"The sandbox is as it was at {name!r}.")

        return await self._calls.make(roll_back, _SNAPSHOT_SECONDS)
