"""Reads and lists a sandbox's files."""

from contextlib import aclosing

from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult

from spacebox import AsyncSandbox, FileInfo, InvalidRequestError
from spacebox.mcp.replies import MAX_IMAGE_BYTES, MAX_IMAGE_SIDE, can_show, image_kind, reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import is_binary, leading

PAGE_BYTES = 24_000


async def read(box: AsyncSandbox, path: str, offset: int, limit: int) -> CallToolResult:
    try:
        # Read more than `limit`, to learn the file's kind and whether it continues.
        data = await _read_range(box, path, offset, PAGE_BYTES + 1)
    except InvalidRequestError as error:
        if error.details.get("reason") == "is_directory":
            raise ToolError(f"{path} is a directory: use list_files.") from error
        raise
    if offset == 0 and (kind := image_kind(data)):
        if len(data) > PAGE_BYTES:
            data = await _read_range(box, path, 0, MAX_IMAGE_BYTES + 1)
        if not can_show(data):
            raise ToolError(
                f"{path} is a {kind} picture{await _of_size(box, path)}, too large to show. Make a "
                f"copy of at most {MAX_IMAGE_BYTES} bytes and {MAX_IMAGE_SIDE} pixels a side."
            )
        return reply(f"{path} is a {kind} picture of {len(data)} bytes.", images=[data])
    if is_binary(data):
        return reply(
            f"[{path} is a binary file{await _of_size(box, path)}. Examine it with run_command or "
            f"run_code. The first bytes here are {data[:16].hex(' ')}]"
        )
    if not data:
        return reply(f"[The file has nothing at offset {offset}.]" if offset else "[Empty file.]")
    page = leading(data, limit)
    if len(page) == len(data):
        return reply(page.decode(errors="replace"))
    end = offset + len(page)
    return reply(
        page.decode(errors="replace"),
        f"[Bytes {offset} to {end} of a file{await _of_size(box, path)}. "
        f"To go on: read_file(path={path!r}, offset={end})]",
    )


async def listing(workspace: Workspace, path: str, depth: int) -> CallToolResult:
    try:
        entries = await workspace.box.files.list(path, depth=depth)
    except InvalidRequestError as error:
        raise ToolError(
            f"{error.message}\nGive a directory, with less depth if it is large, or use find."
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


async def _read_range(box: AsyncSandbox, path: str, offset: int, length: int) -> bytes:
    window, position = bytearray(), 0
    async with aclosing(box.files.stream(path)) as chunks:
        async for chunk in chunks:
            window += chunk[max(offset - position, 0) :]
            position += len(chunk)
            if len(window) >= length:
                break
    return bytes(window[:length])


async def _of_size(box: AsyncSandbox, path: str) -> str:
    """Return " of N bytes", or "" for a symlink or a /proc file, whose size is misleading."""
    entry = await box.files.stat(path)
    return f" of {entry.size_bytes} bytes" if entry.file_type == "file" and entry.size_bytes else ""
