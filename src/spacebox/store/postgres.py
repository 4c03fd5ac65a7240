"""PostgreSQL: one thread writes, so a server's changes keep their order, and several read."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import LifoQueue
from typing import TypeVar

import sqlalchemy as sa

from spacebox.model.errors import HostError
from spacebox.store import postgres_driver, postgres_notices, schema
from spacebox.store.database import Database, Mode
from spacebox.store.postgres_session import Session
from spacebox.store.transaction import Job, Transaction

T = TypeVar("T")

_READERS = 4
_MIGRATION_LOCK = int.from_bytes(b"spacebox")
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_WRITE = "BEGIN ISOLATION LEVEL SERIALIZABLE"


@contextmanager
def opened(url: str) -> Iterator[Database]:
    conninfo = postgres_driver.conninfo(url)
    with closing(Session(conninfo, None)) as session:
        try:
            session.run_patiently(_migrate)
        except sa.exc.DBAPIError as error:
            why = postgres_driver.explain(error.orig or error)
            raise HostError(f"the database's tables can't be set up: {why}") from error
    with closing(_Postgres(conninfo)) as database:
        yield database


def revision(url: str) -> str | None:
    """Without migrating it."""
    with closing(Session(postgres_driver.conninfo(url), None)) as session:
        found: list[str | None] = []
        session.run_patiently(lambda tx: found.append(schema.revision_of(tx)))
    return found[0]


def _migrate(tx: Transaction) -> None:
    tx.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    if schema.is_outdated(schema.revision_of(tx), "the database"):
        schema.migrate(tx)


class _Postgres(Database):
    shared = True

    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo
        self._sender = secrets.token_hex(8)
        # A scan of a small table is cheap, but it conflicts with every change to that table.
        self._writer = _Lane("writer", [Session(conninfo, _WRITE, "SET enable_seqscan = off")])
        self._readers = _Lane("reader", [Session(conninfo, _READ) for _ in range(_READERS)])
        # On its own, so that a notice neither waits for a write nor delays one.
        self._notifier = _Lane("notifier", [Session(conninfo, None)])

    async def erase_plain_env(self) -> None:
        """PostgreSQL's files are its operator's. It vacuums them and recycles its log itself."""

    async def notify(self, words: Collection[str]) -> None:
        if payloads := postgres_notices.payloads(self._sender, words):
            job = Job(lambda tx: postgres_notices.send(tx, payloads))
            await asyncio.wrap_future(self._notifier.change(job))

    def listen(self) -> AsyncGenerator[list[str] | None, None]:
        return postgres_notices.listen(self._conninfo, self._sender)

    def close(self) -> None:
        for lane in (self._writer, self._readers, self._notifier):
            lane.close()

    def _submit(self, mode: Mode, job: Job[T]) -> Future[T]:
        return self._readers.query(job) if mode == "read" else self._writer.change(job)


class _Lane:
    """As many threads as sessions."""

    def __init__(self, name: str, sessions: list[Session]) -> None:
        self._threads = ThreadPoolExecutor(len(sessions), f"database-{name}")
        # The last one used has the warmest caches, and a quiet server never connects the rest.
        self._idle: LifoQueue[Session] = LifoQueue()
        for session in sessions:
            self._idle.put(session)

    def change(self, job: Job[T]) -> Future[T]:
        def run() -> T:
            with self._session() as session:
                return session.run(job)

        return self._threads.submit(run)

    def query(self, job: Job[T]) -> Future[T]:
        """The caller has its answer a round trip before the transaction ends."""
        answer: Future[T] = Future()

        def run() -> None:
            if answer.set_running_or_notify_cancel():
                with self._session() as session:
                    try:
                        answer.set_result(session.run(job, commit=False))
                    except BaseException as error:
                        answer.set_exception(error)
                    else:
                        session.end(commit=True)  # A rollback drops the prepared statements.

        self._threads.submit(run)
        return answer

    def close(self) -> None:
        self._threads.shutdown()
        while not self._idle.empty():
            self._idle.get().close()

    @contextmanager
    def _session(self) -> Iterator[Session]:
        session = self._idle.get()
        try:
            yield session
        finally:
            self._idle.put(session)
