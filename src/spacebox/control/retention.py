"""Forgets what has outlived its promise, so that the database stays flat under steady use."""

import asyncio
import time
from collections.abc import Callable, Collection

import structlog
from prometheus_client import Counter

from spacebox.config.settings import Settings
from spacebox.control.kv import NOTE_SECONDS
from spacebox.control.network.preview_tokens import PREVIEW_TOKEN_SECONDS
from spacebox.model.errors import SpaceboxError
from spacebox.model.node import Node
from spacebox.model.sandbox.lifecycle import WITHOUT_VM, State
from spacebox.store import pruning
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import (
    accounts,
    audit,
    builds,
    credentials,
    datasets,
    deletions,
    idempotency,
    kv,
    operations,
    sandboxes,
    sessions,
    usage,
    volumes,
)
from spacebox.store.queries.cluster import leases
from spacebox.util.tasks import periodic

log = structlog.get_logger()

IDEMPOTENCY_SECONDS = 24 * 3600
UNUSED_CREDENTIAL_SECONDS = 3600
OPERATION_SECONDS = 7 * 24 * 3600
# As long as the guest keeps a command's output.
KEPT_SESSION_SECONDS = 7 * 24 * 3600
UPLOAD_SECONDS = 24 * 3600
_FIRST_SECONDS = 60  # Soon, since a server started on demand may never live an hour.
_EVERY_SECONDS = 3600
_ASKED_AT_ONCE = 16
_PRUNED = Counter("spacebox_pruned_rows", "Rows that have outlived their retention.", ("kind",))


async def run(database: Database, node: Node, settings: Settings) -> None:
    await periodic(
        _EVERY_SECONDS,
        lambda: prune(database, node, time.time(), settings.audit_retention_seconds),
        first=_FIRST_SECONDS,
        warning="could not prune the database",
    )


async def prune(database: Database, node: Node, now: float, audit_seconds: float = 0) -> None:
    """A session is kept while its command runs, and for a week after it was last seen running."""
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
    await forget(database, now, audit_seconds, unknown)


async def forget(
    database: Database, now: float, audit_seconds: float, spared_sandboxes: Collection[str]
) -> None:
    """Each batch is a transaction of its own, and requests get their turns in between."""
    audited_since = now - audit_seconds if audit_seconds else 0
    idle_since = now - KEPT_SESSION_SECONDS - _EVERY_SECONDS
    # A pass that names no key is refused only while the revoked key's row is there.
    passes_since = now - sum(PREVIEW_TOKEN_SECONDS.values())
    chores: dict[str, Callable[[Transaction], int]] = {
        "session_tokens": lambda tx: sessions.prune_tokens(tx, now),
        "sessions": lambda tx: sessions.prune(tx, idle_since, spared_sandboxes),
        "idempotency_keys": lambda tx: idempotency.prune(tx, now - IDEMPOTENCY_SECONDS),
        "operations": lambda tx: operations.prune(tx, now - OPERATION_SECONDS),
        "builds": lambda tx: builds.prune(tx, now - OPERATION_SECONDS),
        "notes": lambda tx: kv.prune(tx, now - NOTE_SECONDS),
        "unfinished_datasets": lambda tx: datasets.prune(tx, now - UPLOAD_SECONDS),
        "unfinished_uploads": lambda tx: usage.prune_uploads(tx, now - UPLOAD_SECONDS),
        "deletions": deletions.prune,
        "deleted_volumes": lambda tx: volumes.prune(tx, now - OPERATION_SECONDS),
        "leases": leases.prune,
        "unused_credentials": lambda tx: credentials.prune(tx, now - UNUSED_CREDENTIAL_SECONDS),
        "deleted_credentials": lambda tx: credentials.prune_deleted(tx, now - OPERATION_SECONDS),
        # For as long as the trail may name one, its name can be looked up.
        "revoked_keys": lambda tx: accounts.prune_keys(tx, min(audited_since, passes_since)),
        "audit_events": lambda tx: audit.prune(tx, audited_since),
    }
    for kind, chore in chores.items():
        try:
            count = pruning.BATCH
            while count >= pruning.BATCH:
                _PRUNED.labels(kind).inc(count := await database.write_unsynced(chore))
        except SpaceboxError as error:  # One table's trouble must not let the others grow.
            log.warning("could not prune the database", kind=kind, why=error.message)
