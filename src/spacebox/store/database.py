"""The database: SQLite for one machine, PostgreSQL for many.

On PostgreSQL a query or a change may run more than once, so it must have no effect outside its
transaction but through `after_commit`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Concatenate, Literal, ParamSpec, TypeVar

from spacebox.model.disk import WithRoom
from spacebox.model.errors import HostError, InvalidRequestError
from spacebox.store.transaction import Job, Transaction, after_commit, among, now

__all__ = ["Database", "Transaction", "after_commit", "among", "now"]

P = ParamSpec("P")
T = TypeVar("T")

Mode = Literal["read", "durable", "unsynced"]


class Database(ABC):
    # Whether other servers may be using it too.
    shared: bool

    @staticmethod
    def open(
        path_or_url: Path | str, with_room: WithRoom = lambda write, _: write()
    ) -> AbstractContextManager["Database"]:
        """Open a SQLite file or a PostgreSQL URL, creating its tables or updating them."""
        if isinstance(path_or_url, Path):
            from spacebox.store.backends import sqlite

            return sqlite.opened(path_or_url, with_room)
        try:
            from spacebox.store.backends import postgres
        except ImportError as error:
            raise HostError("PostgreSQL needs `pip install 'spacebox[cluster]'`") from error
        return postgres.opened(path_or_url)

    async def read(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run("read", lambda tx: query(tx, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once the change would survive a power cut."""
        return await self._run("durable", lambda tx: change(tx, *args, **kwargs))

    async def write_unsynced(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Survives a killed server. For what a power cut would end anyway, such as a command."""
        return await self._run("unsynced", lambda tx: change(tx, *args, **kwargs))

    def write_soon(
        self, change: Callable[Concatenate[Transaction, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """For a change that may be lost. It still comes before any write asked for later here.

        On SQLite it comes before any later read too.
        """
        self._submit("unsynced", Job(lambda tx: change(tx, *args, **kwargs)))

    @abstractmethod
    async def erase_plain_env(self) -> None:
        """From wherever it outlasts its rows: free pages, logs and our own copies."""

    @abstractmethod
    async def notify(self, words: Collection[str]) -> None:
        """Tell the other servers that are listening. A word is short ASCII with no spaces."""

    @abstractmethod
    def listen(self) -> AsyncGenerator[list[str] | None, None]:
        """The other servers' words. None, on each connection, means that some may be missed."""

    @abstractmethod
    def _submit(self, mode: Mode, job: Job[T]) -> Future[T]: ...

    async def _run(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(mode, Job(work)))
        except UnicodeEncodeError as error:
            raise InvalidRequestError("text must not contain lone surrogates") from error
