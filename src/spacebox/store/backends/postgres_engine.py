"""PostgreSQL connections: their settings and time limits."""

import math
import os
import re
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy.pool import ConnectionPoolEntry

from spacebox.model.errors import HostError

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
# The server must drop an unreachable client, or its locks would block all the others.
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
        given = None  # The error's message would show the password.
    # An unescaped @ or / turns part of a password into a host, port or name, which errors show.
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


def create_engine(info: str, *, isolation: str, size: int = 1, settings: str = "") -> sa.Engine:
    """Each connection has a `Watchdog` in `info["watchdog"]`, armed while it is checked out."""
    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(info),
        isolation_level=isolation,
        pool_size=size,
        pool_use_lifo=True,  # The connection used last has the warmest caches.
        hide_parameters=True,
        use_native_hstore=False,
    )

    @sa.event.listens_for(engine, "connect", insert=True)  # Before SQLAlchemy's own queries.
    def set_up(driver: psycopg.Connection[Any], entry: ConnectionPoolEntry) -> None:
        entry.info["watchdog"] = Watchdog(driver.fileno())
        driver.adapters.register_loader("numeric", _NumericLoader)
        driver.execute(_SETTINGS + settings)
        driver.commit()

    @sa.event.listens_for(engine, "checkin")
    def disarm(driver: object, entry: ConnectionPoolEntry) -> None:
        if driver is not None:  # It is None if the connection was lost or never made.
            entry.info["watchdog"].disarm()

    for event in ("before_cursor_execute", "after_cursor_execute"):
        sa.event.listen(engine, event, lambda tx, *_: tx.info["watchdog"].arm())
    sa.event.listen(engine, "checkout", lambda _, entry, __: entry.info["watchdog"].arm())
    sa.event.listen(engine, "close", lambda _, entry: entry.info["watchdog"].stop())
    return engine


def error_summary(error: BaseException) -> str:
    """Return only the first line, because the others can quote a row."""
    return str(error).strip().partition("\n")[0]


class Watchdog:
    """Shuts a socket down `ANSWER_SECONDS` after the last `arm`, which fails a blocked call."""

    def __init__(self, fd: int) -> None:
        self.expired = False
        self._stopped = threading.Event()
        # A duplicate, because libpq may close its descriptor and the number may be reused.
        self._socket = socket.socket(fileno=os.dup(fd))
        self.arm()
        threading.Thread(target=self._watch, name="database-watchdog", daemon=True).start()

    def arm(self) -> None:
        self._deadline = time.monotonic() + ANSWER_SECONDS

    def disarm(self) -> None:
        self._deadline = math.inf

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        with self._socket, suppress(OSError):
            while (remaining := self._deadline - time.monotonic()) > 0:
                if self._stopped.wait(min(remaining, 1)):
                    return
            self.expired = True
            self._socket.shutdown(socket.SHUT_RDWR)


class _NumericLoader(Loader):
    """Loads NUMERIC (such as a sum) as int or float, as SQLite does, instead of Decimal."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)
