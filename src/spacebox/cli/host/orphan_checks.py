"""`spacebox doctor`'s checks of the database, and of what has lost its record."""

import asyncio
from collections.abc import Iterator
from typing import Literal

from spacebox.cli.admin import local_database
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.spec import MIB
from spacebox.orphans import new_database
from spacebox.orphans.service import Orphans
from spacebox.store import inventory

_LISTED = 20

# A check's name, status, detail and fix.
Finding = tuple[str, Literal["ok", "warn", "fail"], str, str | None]


def run(paths: Paths, settings: Settings) -> Iterator[Finding]:
    try:
        if local_database.is_due(paths, settings):  # An older server may be using it.
            yield (
                "orphans",
                "warn",
                "not looked for until the database is migrated",
                "spacebox serve",
            )
            return
        with Orphans.open(paths, settings) as service:
            is_lost, found = asyncio.run(_is_lost(service)), asyncio.run(service.all())
            missing = asyncio.run(service.missing_folders())
    except SpaceboxError as error:
        yield "database", "fail", error.message, None
        return
    if is_lost:
        yield (
            "database",
            "fail",
            "the home has been used, but its database is missing or new",
            new_database.FIX,
        )
    for folder in missing[:_LISTED]:
        fix = "mount or copy it back, restore a backup, or delete what it belonged to"
        yield "files", "fail", f"{folder} is missing", fix
    needs = " (with SPACEBOX_DATABASE_URL set)" if paths.node_id.exists() else ""
    for each in found[:_LISTED]:
        detail = f"the {each.kind} {each.id} ({-(-each.size_bytes // MIB)} MiB) is kept: {each.why}"
        fix = f"`spacebox orphans recover {each.id}`{needs}, or `{each.remove_command}`"
        yield "orphans", "warn", detail, fix
    if len(found) > _LISTED:
        yield "orphans", "warn", f"and {len(found) - _LISTED} more", "spacebox orphans ls"
    if not found:
        yield "orphans", "ok", "all that is stored has its record", None


async def _is_lost(service: Orphans) -> bool:
    if service.paths.node_id.exists() or not new_database.home_is_used(service.paths):
        return False
    return service.database is None or await service.database.read(inventory.is_new)
