"""Opens the database that a path or a URL names."""

from contextlib import AbstractContextManager
from pathlib import Path

from spacebox.model.errors import HostError
from spacebox.store.backends import sqlite
from spacebox.store.database import Database


def open_database(
    path_or_url: Path | str, retry_if_full: sqlite.RetryIfFull = lambda write, _: write()
) -> AbstractContextManager[Database]:
    """Open a SQLite file or a PostgreSQL URL, and create or migrate its tables."""
    if isinstance(path_or_url, Path):
        return sqlite.opened(path_or_url, retry_if_full)
    try:
        from spacebox.store.backends import postgres
    except ImportError as error:
        raise HostError("PostgreSQL needs `pip install 'spacebox[cluster]'`") from error
    return postgres.opened(path_or_url)
