"""Opens the database for the commands that use it directly. Opening it migrates it."""

from contextlib import AbstractContextManager

from spacebox.client.transport import local
from spacebox.config import loader
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError
from spacebox.orphans import new_database
from spacebox.store import inspection, schema
from spacebox.store.connect import open_database
from spacebox.store.database import Database


def open_configured() -> AbstractContextManager[Database]:
    paths, settings = loader.load()
    if not settings.database_url:  # A pod's home may be read-only.
        paths.make_home()
    new_database.check_file(paths, settings)
    refuse_under_older_server(paths, settings)
    return open_database(settings.database_url or paths.database)


def needs_migration(paths: Paths, settings: Settings) -> bool:
    if settings.database_url:
        from spacebox.store.backends import postgres  # It needs the extra [cluster].

        revision = postgres.revision(settings.database_url)
    elif new_database.file_is_missing(paths, settings):
        return False
    else:
        revision = inspection.read(paths.database).revision
    return schema.is_outdated(revision, "the database")


def refuse_under_older_server(paths: Paths, settings: Settings) -> None:
    """Refuse to migrate under an older server, which would keep writing rows in the old form."""
    if local.find(paths) and needs_migration(paths, settings):
        raise HostError("this home's server is of an earlier release; restart it, and try again")
