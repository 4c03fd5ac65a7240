"""One thread's connection to PostgreSQL, and what becomes of a transaction that fails on it."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psycopg
import sqlalchemy as sa
from psycopg import errors
from psycopg.pq import TransactionStatus

from spacebox.model.errors import InvalidRequestError, OutageError
from spacebox.store import postgres_driver
from spacebox.store.postgres_driver import Connection, explain
from spacebox.store.transaction import Job, Transaction

T = TypeVar("T")

_CONTENTION_SECONDS = 10
# A racing insert can show as a duplicate. The next attempt sees the row, and decides again.
_DUPLICATE_RETRIES = 3


class Session:
    def __init__(self, conninfo: str, begin: str | None, settings: str = "") -> None:
        self._begin = begin
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: postgres_driver.connect(conninfo, settings),
            poolclass=sa.NullPool,
            hide_parameters=True,
            use_native_hstore=False,
        )
        self._open: tuple[Transaction, Connection] | None = None
        self._refusal = (float("-inf"), "")

    def run(self, job: Job[T], *, commit: bool = True) -> T:
        """Unless `commit`, the transaction is left for `end`."""
        deadline, pause = time.monotonic() + _CONTENTION_SECONDS, 0.002
        duplicates, replaced = 0, False
        while True:
            tx, driver = self.connect(job.asked_at)
            committing = False
            try:
                tx.begin()
                driver.opening = self._begin
                result = job.attempt(tx)
                if driver.pgconn.transaction_status == TransactionStatus.INERROR:
                    # COMMIT would roll back, and report success.
                    raise RuntimeError("a transaction carried on after a statement had failed")
                if committing := commit:
                    tx.commit()
            except sa.exc.DBAPIError as error:
                cause = error.orig or error
                # After a failover, the server that we reached may be a standby.
                demoted = commit and isinstance(cause, errors.ReadOnlySqlTransaction)
                if driver.closed or demoted:
                    self.close()
                    if committing or replaced:  # A COMMIT with no answer may have happened.
                        raise _unavailable(explain(cause)) from error
                    replaced = True
                    continue
                self.end(commit=False)
                if isinstance(cause, errors.SerializationFailure | errors.DeadlockDetected):
                    if time.monotonic() > deadline:
                        raise _unavailable("too many changes conflict") from error
                elif isinstance(cause, errors.UniqueViolation) and duplicates < _DUPLICATE_RETRIES:
                    duplicates += 1
                elif isinstance(cause, psycopg.DataError | errors.ProgramLimitExceeded):
                    message = f"a value can't be stored or looked up: {explain(cause)}"
                    raise InvalidRequestError(message) from error
                elif isinstance(cause, psycopg.OperationalError):
                    raise _unavailable(explain(cause)) from error
                else:
                    raise
                time.sleep(random.uniform(0, pause))
                pause = min(2 * pause, 0.05)
            except BaseException:
                self.end(commit=False)
                raise
            else:
                job.committed()
                return result

    def run_patiently(self, work: Callable[[Transaction], None]) -> None:
        """With no time limit and no retry. Each statement sees what was committed before it."""
        tx, driver = self.connect(time.monotonic())
        driver.patient = True
        try:
            with tx.begin():
                tx.exec_driver_sql(
                    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;"
                    " SET LOCAL idle_in_transaction_session_timeout = '60s'"
                )
                work(tx)
        except sa.exc.OperationalError as error:
            raise _unavailable(explain(error.orig or error)) from error
        finally:
            driver.patient = False

    def end(self, *, commit: bool) -> None:
        if self._open is None:
            return
        tx, driver = self._open
        driver.opening = None
        with suppress(sa.exc.SQLAlchemyError):
            tx.commit() if commit else tx.rollback()
        if tx.in_transaction() or driver.pgconn.transaction_status != TransactionStatus.IDLE:
            self.close()

    def connect(self, asked_at: float) -> tuple[Transaction, Connection]:
        if self._open is None:
            refused_at, why = self._refusal
            if refused_at > asked_at:  # Else a queue would wait out one timeout for each job.
                raise _unavailable(why)
            try:
                tx = self._engine.connect()
            except sa.exc.DBAPIError as error:
                self._refusal = time.monotonic(), explain(error.orig or error)
                raise _unavailable(self._refusal[1]) from None
            driver = tx.connection.driver_connection
            assert isinstance(driver, Connection)
            self._open = tx, driver
        return self._open

    def close(self) -> None:
        if self._open:
            tx, self._open = self._open[0], None
            tx.invalidate()  # With no ROLLBACK, which a dead server would make us wait for.
            tx.close()


def _unavailable(why: str) -> OutageError:
    return OutageError(f"the server's database failed: {why}")
