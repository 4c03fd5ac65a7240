"""Runs transactions on PostgreSQL, and retries those that are safe to retry."""

import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psycopg
import sqlalchemy as sa
from psycopg import errors
from psycopg.pq import TransactionStatus

from spacebox.model.errors import InvalidRequestError, OutageError
from spacebox.store.backends.postgres_engine import create_engine, error_summary
from spacebox.store.database import Job, Transaction

T = TypeVar("T")

_CONTENTION_SECONDS = 10
# A concurrent insert can appear as a duplicate key. The next attempt sees that row.
_DUPLICATE_RETRIES = 3


class TransactionRunner:
    """A pool of threads, with one pooled connection for each."""

    def __init__(self, conninfo: str, *, isolation: str, size: int = 1, settings: str = "") -> None:
        self._engine = create_engine(conninfo, isolation=isolation, size=size, settings=settings)
        self._threads = ThreadPoolExecutor(size, "database")
        self._connect_failure = (float("-inf"), "")

    def write(self, job: Job[T]) -> Future[T]:
        return self._threads.submit(self._run, job)

    def read(self, job: Job[T]) -> Future[T]:
        """Deliver the result before the COMMIT, which saves the caller a round trip."""
        early_result: Future[T] = Future()

        def run() -> None:
            try:
                if early_result.set_running_or_notify_cancel():
                    self._run(job, early_result)
            except BaseException as error:
                if not early_result.done():
                    early_result.set_exception(error)

        self._threads.submit(run)
        return early_result

    def close(self) -> None:
        self._threads.shutdown()
        self._engine.dispose()

    def _run(self, job: Job[T], early_result: Future[T] | None = None) -> T:
        deadline, pause = time.monotonic() + _CONTENTION_SECONDS, 0.002
        duplicates, reconnected = 0, False
        while True:
            tx, committing = self._connect(job.asked_at), False
            watchdog = tx.info["watchdog"]
            try:
                result = job.attempt(tx)
                if tx.connection.pgconn.transaction_status == TransactionStatus.INERROR:
                    # COMMIT would roll back, and report success.
                    raise RuntimeError("a transaction carried on after a statement had failed")
                if early_result:
                    early_result.set_result(result)
                committing = True
                tx.commit()  # Reads too: a rollback drops the prepared statements.
                job.committed()
                return result
            except sa.exc.DBAPIError as error:
                cause = error.orig or error
                reason = "no answer in time" if watchdog.expired else error_summary(cause)
                # After a failover, this connection's server may have become a standby.
                demoted = not early_result and isinstance(cause, errors.ReadOnlySqlTransaction)
                if error.connection_invalidated or demoted:
                    tx.invalidate()
                    if committing or reconnected:  # An unanswered COMMIT may have succeeded.
                        raise outage(reason) from error
                    reconnected = True
                elif isinstance(cause, errors.SerializationFailure | errors.DeadlockDetected):
                    if time.monotonic() > deadline:
                        raise outage("too many changes conflict") from error
                elif isinstance(cause, errors.UniqueViolation) and duplicates < _DUPLICATE_RETRIES:
                    duplicates += 1
                elif isinstance(cause, psycopg.DataError | errors.ProgramLimitExceeded):
                    message = f"a value can't be stored or looked up: {reason}"
                    raise InvalidRequestError(message) from error
                elif isinstance(cause, psycopg.OperationalError):
                    raise outage(reason) from error
                else:
                    raise
            finally:
                with suppress(sa.exc.SQLAlchemyError):  # Don't hide the original error.
                    tx.rollback()
                tx.close()
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 0.05)

    def _connect(self, asked_at: float) -> Transaction:
        failed_at, reason = self._connect_failure
        # Jobs queued behind a failed connect fail with it, instead of each waiting for a timeout.
        if failed_at > asked_at:
            raise outage(reason)
        try:
            return self._engine.connect()
        except sa.exc.DBAPIError as error:
            reason = error_summary(error.orig or error)
            self._connect_failure = time.monotonic(), reason
            raise outage(reason) from None


def outage(reason: str) -> OutageError:
    return OutageError(f"the server's database failed: {reason}")
