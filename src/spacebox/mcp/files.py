"""Reads, edits and lists a sandbox's files."""

from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult

from spacebox import AsyncSandbox, FileInfo, InvalidRequestError, Page
from spacebox.mcp.replies import MAX_IMAGE_BYTES, MAX_IMAGE_SIDE, can_show, image_kind, reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import is_binary

PAGE_CHARACTERS = 24_000
PAGE_LINES = 2_000
# Enough of a file's start to tell what kind it is.
_SAMPLE_BYTES = 8_000


async def read(
    workspace: Workspace, path: str, line: int, count: int, column: int
) -> CallToolResult:
    box, located = workspace.box, await workspace.locate(path)
    try:
        sample = await box.files.read_bytes(located, length=_SAMPLE_BYTES)
    except InvalidRequestError as error:
        if error.details.get("reason") == "is_directory":
            raise ToolError(f"{path} is a directory: use list_files.") from error
        raise
    if kind := image_kind(sample):
        return await _picture(box, located, kind)
    if is_binary(sample):
        return reply(
            f"[{path} is a binary file{await _of_size(box, located)}. Examine it with run_command "
            f"or run_code. Its first bytes are {sample[:16].hex(' ')}]"
        )
    page = await box.files.read_lines(
        located, line, count, column=column, max_characters=PAGE_CHARACTERS
    )
    if not page.lines:
        return reply(f"[The file has no line {line}.]" if sample else "[Empty file.]")
    return reply(str(page), _how_to_go_on(located, page))


async def edit(
    workspace: Workspace, path: str, old: str, new: str, *, replace_all: bool
) -> CallToolResult:
    located = await workspace.locate(path)
    done = await workspace.box.files.edit(located, old, new, replace_all=replace_all)
    times = "" if done.replacements == 1 else f"{done.replacements} times, first "
    return reply(f"Replaced it {times}at line {done.line} of {located}.")


async def write(workspace: Workspace, path: str, content: str, *, append: bool) -> CallToolResult:
    located = await workspace.locate(path)
    count = await workspace.box.files.write(located, content, append=append)
    return reply(f"{'Appended' if append else 'Wrote'} {count} bytes to {located}.")


async def listing(workspace: Workspace, path: str, depth: int) -> CallToolResult:
    try:
        entries = await workspace.box.files.list(await workspace.locate(path), depth=depth)
    except InvalidRequestError as error:
        raise ToolError(
            f"{error.message}\nGive a directory, with less depth if it is large, or use glob."
        ) from error
    text = "\n".join(map(_line, entries))
    return reply(await workspace.saved.truncate_text(text) or "[Empty directory.]")


def _line(entry: FileInfo) -> str:
    endings = {
        "directory": "/",
        "symlink": f" -> {entry.symlink_target}",
        "file": f"  {entry.size_bytes} bytes",
    }
    return entry.path + endings.get(entry.file_type, "  (special)")


def _how_to_go_on(path: str, page: Page) -> str:
    if page.next_line is None:
        return ""
    what, column = (
        ("line", f", column={page.next_column}") if page.next_column > 1 else ("file", "")
    )
    return f"[The {what} goes on: read_file(path={path!r}, line={page.next_line}{column})]"


async def _picture(box: AsyncSandbox, path: str, kind: str) -> CallToolResult:
    data = await box.files.read_bytes(path, length=MAX_IMAGE_BYTES + 1)
    if not can_show(data):
        raise ToolError(
            f"{path} is a {kind} picture{await _of_size(box, path)}, too large to show. Make a "
            f"copy of at most {MAX_IMAGE_BYTES} bytes and {MAX_IMAGE_SIDE} pixels a side."
        )
    return reply(f"{path} is a {kind} picture of {len(data)} bytes.", images=[data])


async def _of_size(box: AsyncSandbox, path: str) -> str:
    """Return " of N bytes", or "" for a symlink or a /proc file, whose size is misleading."""
    entry = await box.files.stat(path)
    return f" of {entry.size_bytes} bytes" if entry.file_type == "file" and entry.size_bytes else ""
