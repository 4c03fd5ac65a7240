"""Connections to PostgreSQL that fail soon and spend no round trip on BEGIN."""

import re
import time
from collections.abc import Generator
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from spacebox.model.errors import HostError

T = TypeVar("T")

STATEMENT_SECONDS = 10
# A frozen server's kernel still answers keepalives, and its own timeouts never fire.
ANSWER_SECONDS = STATEMENT_SECONDS + 2

# The URL can override these.
_DEFAULTS = {
    "application_name": "spacebox",
    "connect_timeout": "3",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
    "target_session_attrs": "read-write",
}
# The server must drop a client that is cut off, or its locks would stop all the others.
_SETTINGS = f"""
    SET statement_timeout = '{STATEMENT_SECONDS}s';
    SET idle_in_transaction_session_timeout = '5s';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '15s';
    SET jit = off;
    SET extra_float_digits = 3;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
"""


def conninfo(url: str) -> str:
    try:
        given = conninfo_to_dict(url) if url.startswith(("postgresql://", "postgres://")) else None
    except (psycopg.Error, UnicodeError):
        given = None  # Its message quotes the URL.
    # With a bare @ or / in it, part of a password is taken for a name, which errors would show.
    if (
        given is None
        or "@" in f"{given.get('host')}{given.get('dbname')}"
        or not re.fullmatch(r"[\d,]*", str(given.get("port", "")))
    ):
        raise HostError(
            "the database's URL must be like postgresql://USER:PASSWORD@HOST:PORT/NAME,"
            " with special characters percent-encoded"
        )
    return make_conninfo("", **(_DEFAULTS | given | {"client_encoding": "utf8"}))


def connect(info: str, settings: str) -> "Connection":
    connection = Connection.connect(info, autocommit=True, cursor_factory=_Cursor)
    try:
        connection.adapters.register_loader("numeric", _PlainNumbers)
        connection.execute(_SETTINGS + settings)
    except BaseException:
        connection.close()
        raise
    return connection


def explain(error: BaseException) -> str:
    """The first line alone: the others can quote a row."""
    return str(error).strip().partition("\n")[0]


class Connection(psycopg.Connection[Any]):
    # Sent along with the next statement.
    opening: str | None = None
    # Whether an answer may take any time, as a migration's does.
    patient = False

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(gen if self.patient else self._limited(gen), *args, **kwargs)

    def _limited(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        deadline, ready = time.monotonic() + ANSWER_SECONDS, None
        try:
            while True:
                # The driver comes back here several times a second, ready or not.
                ready = yield steps.send(ready)
                if not ready and time.monotonic() > deadline:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer in {ANSWER_SECONDS} s")
        except StopIteration as end:
            result: T = end.value
            return result


class _Cursor(psycopg.Cursor[Any]):
    def execute(self, *args: Any, **kwargs: Any) -> Self:
        if (opening := self._take_opening()) is None:
            return super().execute(*args, **kwargs)
        failure = None
        try:
            with self.connection.pipeline():
                try:
                    self.connection.execute(opening)
                    super().execute(*args, **kwargs)
                except Exception as error:
                    failure = error  # Kept from the pipeline, which would log what follows from it.
        except psycopg.Error as error:
            failure = failure or error
        if failure:
            raise failure
        return self

    def executemany(self, *args: Any, **kwargs: Any) -> None:
        if opening := self._take_opening():
            self.connection.execute(opening)
        super().executemany(*args, **kwargs)

    def _take_opening(self) -> str | None:
        connection = self.connection
        assert isinstance(connection, Connection)
        opening, connection.opening = connection.opening, None
        return opening


class _PlainNumbers(Loader):
    """A sum of big integers is an int, as on SQLite, and not a Decimal."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)
