"""NOTIFY and LISTEN between servers. A payload is the sender's id and words, space-separated."""

import asyncio
import random
import re
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

import psycopg
import sqlalchemy as sa
import structlog
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn

from spacebox.store.backends.postgres_engine import error_summary
from spacebox.store.database import Transaction

# After this long without data the listener pings the server. After as long again it reconnects.
QUIET_SECONDS = 3.0
_PAYLOAD_BYTES = 7900
_WORD = re.compile(r"[!-~]{1,512}")
_LISTEN = b"LISTEN spacebox"
_NOTIFY = sa.text("SELECT pg_notify('spacebox', each) FROM unnest(CAST(:payloads AS text[])) each")

_log = structlog.get_logger()


def payloads(sender: str, words: Collection[str]) -> list[str]:
    packed: list[str] = []
    for word in words:
        if not _WORD.fullmatch(word):
            raise ValueError(f"{word!r} is not a short ASCII word")
        if not packed or len(packed[-1]) + len(word) >= _PAYLOAD_BYTES:
            packed.append(sender)
        packed[-1] += f" {word}"
    return packed


def send(tx: Transaction, payloads: list[str]) -> None:
    tx.execute(_NOTIFY, {"payloads": payloads}).close()


async def listen(conninfo: str, own_id: str) -> AsyncGenerator[list[str] | None, None]:
    warned = False
    while True:
        try:
            connection = await psycopg.AsyncConnection.connect(conninfo, autocommit=True)
            async with aclosing(_receive(connection.pgconn, own_id)) as batches:
                async for words in batches:
                    warned = False
                    yield words
        except (psycopg.Error, OSError) as error:
            if not warned:
                _log.warning("not listening to the database", reason=error_summary(error))
            warned = True
        await asyncio.sleep(random.uniform(0.1, 0.5))


async def _receive(pgconn: PGconn, own_id: str) -> AsyncGenerator[list[str] | None, None]:
    """Uses libpq directly: a cancelled psycopg query waits up to 10 s for a frozen server."""
    try:
        pgconn.send_query(_LISTEN)
        query_pending, listening = True, False
        while True:
            if not await _readable(pgconn.socket):
                if query_pending:
                    raise TimeoutError("no answer")
                pgconn.send_query(_LISTEN)  # Repeating it is harmless, so it serves as the ping.
                query_pending = True
                continue
            pgconn.consume_input()
            while query_pending and not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:
                    query_pending = False
                elif result.status != ExecStatus.COMMAND_OK:
                    raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
            if not query_pending and not listening:
                listening = True
                yield None
            words: list[str] = []
            while notification := pgconn.notifies():
                sender, _, text = notification.extra.decode(errors="replace").partition(" ")
                if sender != own_id:
                    words += text.split()
            if words:
                yield words
    finally:
        pgconn.finish()


async def _readable(fd: int) -> bool:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        async with asyncio.timeout(QUIET_SECONDS):
            await ready.wait()
    except TimeoutError:
        pass
    finally:
        loop.remove_reader(fd)
    return ready.is_set()
