"""The connection to SQLite: one thread runs every transaction, in order."""

import asyncio
import contextvars
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import sqlalchemy as sa

from spacebox.model.errors import HostError, OutageError
from spacebox.store import schema
from spacebox.store.database import Database, Job, Mode, Transaction

T = TypeVar("T")

WAL_BYTES = 8 * 1024 * 1024

# IMMEDIATE takes the write lock first, so that another process can't make us fail half-way.
_BEGIN: dict[Mode, tuple[str, ...]] = {
    "read": ("BEGIN",),
    "durable": ("PRAGMA synchronous=FULL", "BEGIN IMMEDIATE"),
    "unsynced": ("PRAGMA synchronous=NORMAL", "BEGIN IMMEDIATE"),
}
# SQLite reports an exceeded quota, and a lack of space for its WAL index, as I/O errors.
_DISK_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_SHMOPEN")
_FULL_DISK_ADVICE = (
    ". Delete sandboxes, snapshots, templates or datasets, or free space on the host"
)
_ERASE_PLAIN_ENV = """
    UPDATE sandboxes SET env = '{}' WHERE json_type(env) = 'object';
    UPDATE sessions SET target = json_remove(target, '$.env');
    DELETE FROM idempotency_keys;
    VACUUM;
"""


class RetryIfFull(Protocol):
    def __call__(self, write: Callable[[], T], is_full: Callable[[Exception], bool], /) -> T:
        """Run `write`. If the disk is full, free some reserved space and run it again."""


@contextmanager
def opened(path: Path, retry_if_full: RetryIfFull) -> Iterator[Database]:
    path.touch(mode=0o600)
    options = {"check_same_thread": False, "timeout": 30, "isolation_level": None}
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(
        url, connect_args=options, poolclass=sa.NullPool, hide_parameters=True
    )
    with engine.connect() as connection, ThreadPoolExecutor(1, "database") as thread:
        database = _Sqlite(path, connection, thread, retry_if_full)
        try:
            retry_if_full(database.prepare, _is_disk_full)
        except sqlite3.DatabaseError as error:
            raise HostError(f"{path} can't be opened: {error}") from error
        yield database


def _is_disk_full(error: Exception) -> bool:
    return getattr(getattr(error, "orig", error), "sqlite_errorname", None) in _DISK_FULL


class _Sqlite(Database):
    shared = False

    def __init__(
        self,
        path: Path,
        connection: sa.Connection,
        thread: ThreadPoolExecutor,
        retry_if_full: RetryIfFull,
    ) -> None:
        self._retry_if_full = retry_if_full
        self._path = path
        self._connection = connection
        driver = connection.connection.driver_connection
        assert isinstance(driver, sqlite3.Connection)
        self._sqlite = driver
        self._thread = thread

    def prepare(self) -> None:
        self._sqlite.executescript("PRAGMA journal_mode=WAL; PRAGMA foreign_keys=1")
        # Without a limit, the log stays as large as the largest transaction made it.
        self._sqlite.execute(f"PRAGMA journal_size_limit={WAL_BYTES}")
        revision = self._transact("read", schema.revision_of)
        if not schema.is_outdated(revision, str(self._path)):
            return
        if revision:
            backup = self._backup_path(revision)
            backup.touch(mode=0o600)
            with closing(sqlite3.connect(backup)) as copy:
                self._sqlite.backup(copy)
        self._transact("durable", schema.migrate)

    async def erase_plain_env(self) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._erase_plain_env))
        except sqlite3.OperationalError as error:
            raise OutageError(f"the server's database failed: {error}") from error

    async def notify(self, words: Collection[str]) -> None:
        pass

    async def listen(self) -> AsyncGenerator[list[str] | None, None]:
        await asyncio.Future()  # Wait forever: there is no other server.
        yield None

    def _erase_plain_env(self) -> None:
        self._sqlite.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        # A database of 0009 holds plain `env` too, if no server ever started on it.
        for backup in map(self._backup_path, ("0008", "0009")):
            if backup.exists():
                with closing(sqlite3.connect(backup)) as copy:
                    copy.executescript(_ERASE_PLAIN_ENV)

    def _backup_path(self, revision: str) -> Path:
        """Return the path of the backup that is made before migrating from that revision."""
        return self._path.with_name(f"{self._path.name}.{revision}.backup")

    def _submit(self, mode: Mode, job: Job[T]) -> Future[T]:
        return self._thread.submit(contextvars.copy_context().run, self._execute, mode, job)

    def _execute(self, mode: Mode, job: Job[T]) -> T:
        def attempt() -> T:
            return self._transact(mode, lambda tx: job.attempt(tx, time.time()))

        try:
            result = self._retry_if_full(attempt, _is_disk_full)
        except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
            cause = getattr(error, "orig", error)
            advice = _FULL_DISK_ADVICE if _is_disk_full(error) else ""
            raise OutageError(f"the server's database failed: {cause}{advice}") from error
        job.committed()
        return result

    def _transact(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        with self._connection.begin():
            for statement in _BEGIN[mode]:
                self._sqlite.execute(statement)
            return work(self._connection)
