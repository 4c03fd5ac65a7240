"""Forgets what has outlived its promise, so that the database stays flat under steady use."""

import asyncio
import time

import structlog

from spacebox.control.notes import NOTE_SECONDS
from spacebox.control.sessions import SESSION_SECONDS
from spacebox.model.errors import SpaceboxError
from spacebox.model.lifecycle import WITHOUT_VM, State
from spacebox.model.node import Node
from spacebox.store import builds, credentials, idempotency, notes, operations, sandboxes, sessions
from spacebox.store.database import Database, Transaction

log = structlog.get_logger()

IDEMPOTENCY_SECONDS = 24 * 3600
UNUSED_CREDENTIAL_SECONDS = 3600
OPERATION_SECONDS = 7 * 24 * 3600
_FIRST_SECONDS = 60  # Soon, since a server started on demand may never live an hour.
_EVERY_SECONDS = 3600
_ASKED_AT_ONCE = 16


async def keep_house(database: Database, node: Node) -> None:
    await asyncio.sleep(_FIRST_SECONDS)
    while True:
        try:
            await prune(database, node, time.time())
        except SpaceboxError as error:
            log.warning("could not prune the database", why=error.message)
        await asyncio.sleep(_EVERY_SECONDS)


async def prune(database: Database, node: Node, now: float) -> None:
    """A session is kept while its command runs, and for a day after it was last seen running."""
    states = await database.read(sandboxes.states)
    unknown = {each for each, state in states.items() if state is State.SUSPENDED}
    turns = asyncio.Semaphore(_ASKED_AT_ONCE)

    async def note_running(sandbox_id: str) -> None:
        try:
            async with turns:
                running = await (await node.processes(sandbox_id)).running()
        except SpaceboxError:  # Paused, as a rule.
            unknown.add(sandbox_id)
        else:
            await database.write_unsynced(sessions.touch, sandbox_id, [p.id for p in running])

    live = [each for each, state in states.items() if state not in WITHOUT_VM]
    await asyncio.gather(*map(note_running, live))

    def forget(tx: Transaction) -> None:
        idempotency.prune(tx, now - IDEMPOTENCY_SECONDS)
        credentials.prune(tx, now - UNUSED_CREDENTIAL_SECONDS)
        operations.prune(tx, now - OPERATION_SECONDS)
        notes.prune(tx, now - NOTE_SECONDS)
        builds.prune(tx, now - OPERATION_SECONDS)
        sessions.prune(tx, now - SESSION_SECONDS - _EVERY_SECONDS, unknown)

    await database.write_unsynced(forget)
