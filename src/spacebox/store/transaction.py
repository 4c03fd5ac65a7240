"""What a query can ask of the transaction that it runs in."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import sqlalchemy as sa

from spacebox.model.audit import ACTOR, Actor

T = TypeVar("T")

Transaction = sa.Connection

_STARTED_AT = sa.text("SELECT date_part('epoch', transaction_timestamp())")


@dataclass
class _Attempt:
    started_at: float | None
    actor: Actor
    callbacks: list[Callable[[], object]] = field(default_factory=list)


class Job(Generic[T]):
    """A transaction that was asked for. It may take several attempts, and the last one counts."""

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
    """Call it on the caller's event loop if this attempt commits, even if the caller has gone."""
    tx.info["attempt"].callbacks.append(callback)


def actor_of(tx: Transaction) -> Actor:
    """On whose behalf it was asked for."""
    attempt: _Attempt = tx.info["attempt"]
    return attempt.actor


def now(tx: Transaction) -> float:
    """When the transaction began, by the database's clock, in seconds since the epoch."""
    attempt: _Attempt = tx.info["attempt"]
    if attempt.started_at is None:
        attempt.started_at = float(tx.execute(_STARTED_AT).scalar_one())
    return attempt.started_at


def among(
    tx: Transaction, column: sa.ColumnElement[str], values: Collection[str]
) -> sa.ColumnElement[bool]:
    """`IN`, for a list that grows with a cluster: PostgreSQL takes 65,535 parameters at most."""
    if tx.dialect.name == "sqlite":
        return column.in_(values)
    return column.in_(sa.select(sa.func.unnest(sa.literal(list(values), sa.ARRAY(sa.Text)))))
