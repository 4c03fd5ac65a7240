"""The connection to SQLite: one thread runs every transaction, in order."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from spacebox.model.errors import HostError, UnavailableError

P = ParamSpec("P")
T = TypeVar("T")

Transaction = sa.Connection


class Database:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        driver = connection.connection.driver_connection
        assert isinstance(driver, sqlite3.Connection)
        self._sqlite = driver
        self._thread = ThreadPoolExecutor(1, "database")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """Open the file, creating it or bringing it up to date."""
        path.touch(mode=0o600)
        options = {"check_same_thread": False, "timeout": 30, "isolation_level": None}
        url = sa.URL.create("sqlite", database=str(path))
        engine = sa.create_engine(
            url, connect_args=options, poolclass=sa.NullPool, hide_parameters=True
        )
        with engine.connect() as connection:
            database = cls(connection)
            with database._thread:
                try:
                    database._sqlite.executescript("PRAGMA journal_mode=WAL; PRAGMA foreign_keys=1")
                    database._back_up_if_outdated(path)
                    database._transact(_DURABLE, _migrate)
                except CommandError as error:
                    raise HostError(f"{path} was written by a newer spacebox") from error
                except sqlite3.DatabaseError as error:
                    raise HostError(f"{path} can't be opened: {error}") from error
                yield database

    async def read(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._submit(_READ, lambda tx: query(tx, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once the change would survive a power cut."""
        return await self._submit(_DURABLE, lambda tx: change(tx, *args, **kwargs))

    async def write_unsynced(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Survives a killed server. For what a power cut would end anyway, such as a command."""
        return await self._submit(_UNSYNCED, lambda tx: change(tx, *args, **kwargs))

    def write_soon(
        self, change: Callable[Concatenate[Transaction, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """For a change that may be lost. It still comes before any transaction asked for later."""
        self._thread.submit(self._transact, _UNSYNCED, lambda tx: change(tx, *args, **kwargs))

    def _back_up_if_outdated(self, path: Path) -> None:
        revision = self._transact(
            _READ, lambda tx: MigrationContext.configure(tx).get_current_revision()
        )
        scripts = ScriptDirectory.from_config(_alembic())
        if revision in {each.revision for each in scripts.walk_revisions()} - {
            scripts.get_current_head()
        }:
            (backup := path.with_name(f"{path.name}.{revision}.backup")).touch(mode=0o600)
            with closing(sqlite3.connect(backup)) as copy:
                self._sqlite.backup(copy)

    async def _submit(self, begin: tuple[str, ...], work: Callable[[Transaction], T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, self._transact, begin, work)
        except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
            cause = getattr(error, "orig", error)
            raise UnavailableError(f"the server's database failed: {cause}") from error

    def _transact(self, begin: tuple[str, ...], work: Callable[[Transaction], T]) -> T:
        with self._connection.begin():
            for statement in begin:
                self._sqlite.execute(statement)
            return work(self._connection)


# IMMEDIATE takes the write lock first, so that another process can't make us fail half-way.
_READ = ("BEGIN",)
_DURABLE = ("PRAGMA synchronous=FULL", "BEGIN IMMEDIATE")
_UNSYNCED = ("PRAGMA synchronous=NORMAL", "BEGIN IMMEDIATE")


def _alembic(tx: Transaction | None = None) -> Config:
    config = Config(attributes={"connection": tx})
    config.set_main_option("script_location", "spacebox.store:migrations")
    return config


def _migrate(tx: Transaction, revision: str = "head") -> None:
    command.upgrade(_alembic(tx), revision)
