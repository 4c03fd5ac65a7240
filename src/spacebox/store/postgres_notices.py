"""Words between servers, by NOTIFY and LISTEN. A payload is its sender and then the words."""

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

from spacebox.store.postgres_driver import explain
from spacebox.store.transaction import Transaction

# After this long in silence we ask for a sign of life, and after as long again we give up.
QUIET_SECONDS = 3.0
_PAYLOAD_BYTES = 7900
_WORD = re.compile(r"[!-~]{1,512}")
_LISTEN = b"LISTEN spacebox"
_NOTIFY = sa.text("SELECT pg_notify('spacebox', each) FROM unnest(CAST(:payloads AS text[])) each")

_log = structlog.get_logger()


def payloads(sender: str, words: Collection[str]) -> list[str]:
    found: list[str] = []
    for word in words:
        if not _WORD.fullmatch(word):
            raise ValueError(f"{word!r} is not a short ASCII word")
        if not found or len(found[-1]) + len(word) >= _PAYLOAD_BYTES:
            found.append(sender)
        found[-1] += f" {word}"
    return found


def send(tx: Transaction, payloads: list[str]) -> None:
    tx.execute(_NOTIFY, {"payloads": payloads}).close()


async def listen(conninfo: str, own: str) -> AsyncGenerator[list[str] | None, None]:
    complained = False
    while True:
        try:
            connection = await psycopg.AsyncConnection.connect(conninfo, autocommit=True)
            async with aclosing(_hear(connection.pgconn, own)) as heard:
                async for words in heard:
                    complained = False
                    yield words
        except (psycopg.Error, OSError) as error:
            if not complained:
                _log.warning("not listening to the database", reason=explain(error))
            complained = True
        await asyncio.sleep(random.uniform(0.1, 0.5))


async def _hear(link: PGconn, own: str) -> AsyncGenerator[list[str] | None, None]:
    """By libpq's own calls: psycopg's, when cancelled, wait for a server that may be dead."""
    try:
        link.send_query(_LISTEN)
        asking, announced = True, False
        while True:
            if not await _readable(link.socket):
                if asking:
                    raise TimeoutError("no answer")
                link.send_query(_LISTEN)
                asking = True
                continue
            link.consume_input()
            while asking and not link.is_busy():
                if (result := link.get_result()) is None:
                    asking = False
                elif result.status != ExecStatus.COMMAND_OK:
                    raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
            if not asking and not announced:
                announced = True
                yield None
            words: list[str] = []
            while notice := link.notifies():
                sender, _, said = notice.extra.decode(errors="replace").partition(" ")
                if sender != own:
                    words += said.split()
            if words:
                yield words
    finally:
        link.finish()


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
