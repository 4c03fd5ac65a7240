"""PostgreSQL: one thread writes, so a server's changes keep their order, and several read."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import TypeVar

import sqlalchemy as sa

from spacebox.model.errors import HostError
from spacebox.store import schema
from spacebox.store.backends import postgres_engine, postgres_notifications
from spacebox.store.backends.postgres_engine import error_summary
from spacebox.store.backends.postgres_transactions import TransactionRunner, outage
from spacebox.store.database import Database, Job, Mode, Transaction

T = TypeVar("T")

_READERS = 4
_MIGRATION_LOCK = int.from_bytes(b"spacebox")


@contextmanager
def opened(url: str) -> Iterator[Database]:
    conninfo = postgres_engine.conninfo(url)
    try:
        with _migration_transaction(conninfo) as tx:
            tx.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            if schema.is_outdated(schema.revision_of(tx), "the database"):
                schema.migrate(tx)
    except sa.exc.DBAPIError as error:
        reason = error_summary(error.orig or error)
        raise HostError(f"the database's tables can't be set up: {reason}") from error
    with closing(_Postgres(conninfo)) as database:
        yield database


def revision(url: str) -> str | None:
    """Read the schema's revision without migrating."""
    with _migration_transaction(postgres_engine.conninfo(url)) as tx:
        return schema.revision_of(tx)


@contextmanager
def _migration_transaction(conninfo: str) -> Iterator[Transaction]:
    """No time limit and no retry. READ COMMITTED, to see what the lock's last holder did."""
    settings = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = '60s'"
    engine = postgres_engine.create_engine(conninfo, isolation="READ COMMITTED", settings=settings)
    try:
        with engine.begin() as tx:
            tx.info["watchdog"].stop()
            yield tx
    except sa.exc.OperationalError as error:
        raise outage(error_summary(error.orig or error)) from None
    finally:
        engine.dispose()


class _Postgres(Database):
    shared = True

    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo
        self._sender = secrets.token_hex(8)
        # A scan of a small table is cheap, but it conflicts with every change to that table.
        self._writer = TransactionRunner(
            conninfo, isolation="SERIALIZABLE", settings="SET enable_seqscan = off"
        )
        self._readers = TransactionRunner(
            conninfo,
            isolation="REPEATABLE READ",
            size=_READERS,
            settings="SET default_transaction_read_only = on",
        )
        # Separate, so that a notification neither waits for a write nor delays one.
        self._notifier = TransactionRunner(conninfo, isolation="AUTOCOMMIT")

    async def erase_plain_env(self) -> None:
        """Nothing to do: PostgreSQL vacuums its files and recycles its log itself."""

    async def notify(self, words: Collection[str]) -> None:
        if payloads := postgres_notifications.payloads(self._sender, words):
            job = Job(lambda tx: postgres_notifications.send(tx, payloads))
            await asyncio.wrap_future(self._notifier.write(job))

    def listen(self) -> AsyncGenerator[list[str] | None, None]:
        return postgres_notifications.listen(self._conninfo, self._sender)

    def close(self) -> None:
        for runner in (self._writer, self._readers, self._notifier):
            runner.close()

    def _submit(self, mode: Mode, job: Job[T]) -> Future[T]:
        return self._readers.read(job) if mode == "read" else self._writer.write(job)
