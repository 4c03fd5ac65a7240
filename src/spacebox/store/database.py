"""The interface to the database: SQLite on one machine, PostgreSQL in a cluster.

PostgreSQL may run a transaction's function more than once, so the function must have no effect
outside the transaction except through `after_commit`.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Concatenate, Generic, Literal, ParamSpec, TypeVar

import sqlalchemy as sa

from spacebox.model.audit import Actor
from spacebox.model.errors import InvalidRequestError
from spacebox.util.context import ACTOR

P = ParamSpec("P")
T = TypeVar("T")

Mode = Literal["read", "durable", "unsynced"]
Transaction = sa.Connection

_STARTED_AT = sa.text("SELECT date_part('epoch', transaction_timestamp())")


@dataclass
class _Attempt:
    started_at: float | None
    actor: Actor
    callbacks: list[Callable[[], object]] = field(default_factory=list)


class Job(Generic[T]):
    """A submitted transaction. It may be attempted several times, and only the last one counts."""

    def __init__(self, work: Callable[[Transaction], T]) -> None:
        self.asked_at = time.monotonic()
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._attempt = _Attempt(None, ACTOR.get())

    def attempt(self, tx: Transaction, started_at: float | None = None) -> T:
        self._attempt = tx.info["attempt"] = _Attempt(started_at, self._attempt.actor)
        return self._work(tx)

    def committed(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            for callback in self._attempt.callbacks:
                self._loop.call_soon_threadsafe(callback)


def after_commit(tx: Transaction, callback: Callable[[], object]) -> None:
    """Run `callback` on the caller's event loop after the commit, even if the caller has gone."""
    tx.info["attempt"].callbacks.append(callback)


def actor_of(tx: Transaction) -> Actor:
    """Return the actor that started the transaction."""
    attempt: _Attempt = tx.info["attempt"]
    return attempt.actor


def now(tx: Transaction) -> float:
    """Return when the transaction began, by the database's clock, in seconds since the epoch."""
    attempt: _Attempt = tx.info["attempt"]
    if attempt.started_at is None:
        attempt.started_at = float(tx.execute(_STARTED_AT).scalar_one())
    return attempt.started_at


def among(
    tx: Transaction, column: sa.ColumnElement[str], values: Collection[str]
) -> sa.ColumnElement[bool]:
    """Build an `IN` for a list of any length. PostgreSQL takes at most 65,535 parameters."""
    if tx.dialect.name == "sqlite":
        return column.in_(values)
    return column.in_(sa.select(sa.func.unnest(sa.literal(list(values), sa.ARRAY(sa.Text)))))


class Database(ABC):
    # Whether other servers may be using it too.
    shared: bool

    async def read(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run("read", lambda tx: query(tx, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Commit a change, and return once it would survive a power cut."""
        return await self._run("durable", lambda tx: change(tx, *args, **kwargs))

    async def write_unsynced(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Commit without an fsync, for what a power cut would end anyway, such as a command."""
        return await self._run("unsynced", lambda tx: change(tx, *args, **kwargs))

    def write_soon(
        self, change: Callable[Concatenate[Transaction, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Queue a change that may be lost, without waiting for it.

        It runs before this server's later writes, and on SQLite before its later reads too.
        """
        self._submit("unsynced", Job(lambda tx: change(tx, *args, **kwargs)))

    @abstractmethod
    async def erase_plain_env(self) -> None:
        """Erase what remains of unsealed `env` values in free pages, logs and backup copies."""

    @abstractmethod
    async def notify(self, words: Collection[str]) -> None:
        """Send short ASCII words, with no spaces, to the other servers that are listening."""

    @abstractmethod
    def listen(self) -> AsyncGenerator[list[str] | None, None]:
        """Yield the other servers' words, and None on each connect, since some may be missed."""

    @abstractmethod
    def _submit(self, mode: Mode, job: Job[T]) -> Future[T]: ...

    async def _run(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(mode, Job(work)))
        except UnicodeEncodeError as error:
            raise InvalidRequestError("text must not contain lone surrogates") from error
