"""For commands that open the database themselves, which migrates it."""

from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError
from spacebox.orphans import new_database
from spacebox.store import inspection, schema


def is_due(paths: Paths, settings: Settings) -> bool:
    if settings.database_url:
        from spacebox.store.backends import postgres  # It needs the extra [cluster].

        revision = postgres.revision(settings.database_url)
    elif new_database.file_is_missing(paths, settings):
        return False
    else:
        revision = inspection.read(paths.database).revision
    return schema.is_outdated(revision, "the database")


def refuse_under_older_server(paths: Paths, settings: Settings) -> None:
    """It would go on writing rows that the migration has not seen."""
    if local.find(paths) and is_due(paths, settings):
        raise HostError("this home's server is of an earlier release; restart it, and try again")
