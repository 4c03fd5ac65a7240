"""Refuses to put a new database in the place of one that was lost or misnamed."""

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError
from spacebox.store import inventory
from spacebox.store.database import Database

FIX = (
    "Put the database back, correct database_url, or restore a backup into a new home. To go on "
    "with a new one, start once with SPACEBOX_ALLOW_NEW_DATABASE=true: nothing is deleted, and "
    "`spacebox orphans` then recovers what is there"
)


def home_is_used(paths: Paths) -> bool:
    """Whether a server has run here. Only its first start writes the home's API key."""
    folders = paths.sandboxes, paths.snapshots, paths.templates, paths.volumes
    return paths.api_key.exists() or any(any(each.glob("[!.]*")) for each in folders)


def file_is_missing(paths: Paths, settings: Settings) -> bool:
    file = paths.database
    return not (settings.database_url or (file.exists() and file.stat().st_size))


def check_file(paths: Paths, settings: Settings) -> None:
    """Check the file before SQLite opens it, which would replace it and delete the old log."""
    if file_is_missing(paths, settings) and home_is_used(paths) and not settings.allow_new_database:
        raise HostError(
            f"{paths.home} has been used, but {paths.database} is missing or empty. {FIX}"
        )


async def admit(database: Database, settings: Settings, used: str | None) -> None:
    """Refuse a new database at start-up if `used` names a home or storage that holds data."""
    if await database.read(inventory.is_new):
        if used and not settings.allow_new_database:
            raise HostError(f"{used} has been used, but its database is new. {FIX}")
        await database.write(inventory.record_start)
