"""Tells a model which files have changed, and how."""

from mcp.types import CallToolResult

from spacebox.mcp.replies import reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import SAVED_NAMES, shortened


async def report(
    workspace: Workspace, since: str | None, path: str, exclude: list[str], *, diff: bool
) -> CallToolResult:
    snapshot_id = None if since is None else workspace.snapshots.id_of(since)
    path = await workspace.locate(path)
    if path == ".":  # The shell has not left its first directory. The reply should name that.
        path = (await workspace.box.files.stat(path)).path
    found = await workspace.box.files.changes(
        snapshot_id, path, exclude=[*exclude, ".git", SAVED_NAMES], diff=diff, binary=False
    )
    kinds = {"added": found.added, "changed": found.changed, "deleted": found.deleted}
    counts = ", ".join(f"{len(paths)} {kind}" for kind, paths in kinds.items() if paths)
    start = "the sandbox was created" if since is None else repr(since)
    listing = "".join(f"{kind} {each}\n" for kind, paths in kinds.items() for each in paths)
    return reply(
        f"In {shortened(path)}, since {start}: {counts or 'no changes'}.",
        await workspace.saved.truncate_text(listing),
        "[There are more. Narrow the path, or exclude some.]" if found.truncated else "",
        f"[Not compared: {shortened(', '.join(found.skipped))}]" if found.skipped else "",
        await workspace.saved.truncate_text(found.diff or ""),
    )
