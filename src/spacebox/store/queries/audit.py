"""The audit trail. Each event is written in the same transaction as the change it records."""

import time
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from spacebox.model.audit import Actor, AuditEvent, AuditFilter, CredentialUse
from spacebox.model.ids import is_id, least_id_at, new_id
from spacebox.store import pruning
from spacebox.store.database import Transaction, actor_of
from spacebox.store.queries import token_holders
from spacebox.store.tables import audit_events, organizations
from spacebox.util.redaction import without_tokens
from spacebox.util.text import storable

# A page scans at most this many events, so that a selective filter can't stall the database.
SCANNED = 20_000
_REFRESH_SECONDS = 60
_PREFIX = "aud"
_MAX_TEXT = 300
_MAX_ITEMS = 64
_INSERT = audit_events.insert()  # Built once: each command runs it.
_EVENTS = sa.select(*(audit_events.c[each.name] for each in fields(AuditEvent)))


def record(
    tx: Transaction,
    organization_id: str,
    action: str,
    target: str | None = None,
    /,
    *,
    sandbox_id: str | None = None,
    by: Actor | None = None,
    tally: str | None = None,
    **details: Any,
) -> None:
    """Add an event. `details` may hold ids, names and numbers, but no command, env or header."""
    actor = by or actor_of(tx)
    if actor.kind == "sandbox_token" and sandbox_id and not actor.key_id:
        details["token_holders"] = token_holders.sharing(tx, sandbox_id)
    row = {
        "id": new_id(_PREFIX),
        "organization_id": organization_id,
        "time": time.time(),
        "action": action,
        "actor": actor.kind,
        "key_id": actor.key_id,
        "request_id": _sanitize(actor.request_id),
        "sandbox_id": sandbox_id,
        "target": _sanitize(target),
        "details": _sanitize(details),
        "tally": tally,
    }
    tx.execute(_INSERT, row)


def record_use(tx: Transaction, use: CredentialUse) -> None:
    """Keep one event for each counter, credential and host. Its count never decreases."""
    tally = f"{use.tally} {use.credential_id} {use.host}"
    details: dict[str, Any] = {"host": use.host, "requests": use.requests}
    details |= {"first_at": use.first_at, "last_at": use.last_at}
    sandbox_id = use.user_id if is_id("sbx", use.user_id) else None
    if not sandbox_id:
        details["build_id"] = use.user_id
    if known := tx.execute(_EVENTS.where(audit_events.c.tally == tally)).first():
        if use.requests > known.details["requests"]:
            changes: dict[str, Any] = {"details": _sanitize(details)}
            if known.time < time.time() - _REFRESH_SECONDS:  # So that `since` finds recent use.
                changes |= {"id": new_id(_PREFIX), "time": time.time()}
            tx.execute(audit_events.update().filter_by(id=known.id).values(changes))
    # A database that was restored from a backup may not know the organization.
    elif tx.scalar(sa.select(organizations.c.id).filter_by(id=use.organization_id)):
        details |= {"sandbox_id": sandbox_id, "by": Actor("gateway"), "tally": tally}
        record(tx, use.organization_id, "credential.use", use.credential_id, **details)


def page(
    tx: Transaction, organization_id: str, only: AuditFilter, before: str | None, limit: int
) -> tuple[list[AuditEvent], str | None]:
    """Return events, newest first, and the `before` of the next page if there is one."""
    event = audit_events.c
    indexed = [event.organization_id == organization_id]
    if only.sandbox_id:
        indexed.append(event.sandbox_id == only.sandbox_id)
    if before:
        indexed.append(event.id < before)
    if only.since is not None:
        indexed.append(event.id >= least_id_at(_PREFIX, only.since))
    if only.until is not None:
        indexed.append(event.id < least_id_at(_PREFIX, only.until))
    newest_first = event.id.desc()
    ids = sa.select(event.id).where(*indexed).order_by(newest_first)
    oldest: str | None = tx.scalar(ids.offset(SCANNED).limit(1))
    query = _EVENTS.where(*indexed, event.id >= (oldest or ""))
    for name in ("actor", "key_id", "target"):
        if wanted := getattr(only, name):
            query = query.where(event[name] == wanted)
    if only.action:
        has_prefix = event.action.startswith(f"{only.action}.", autoescape=True)
        query = query.where(sa.or_(event.action == only.action, has_prefix))
    rows = tx.execute(query.order_by(newest_first).limit(limit + 1))
    found = [AuditEvent(**row._mapping) for row in rows]
    return found[:limit], found[limit - 1].id if len(found) > limit else oldest


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, audit_events, audit_events.c.id < least_id_at(_PREFIX, before))


def _sanitize(value: Any) -> Any:
    match value:
        case str():
            return storable(without_tokens(value)[:_MAX_TEXT])
        case dict():
            return {name: _sanitize(each) for name, each in value.items() if each is not None}
        case list() | tuple():
            rest = [f"and {len(value) - _MAX_ITEMS} more"] if len(value) > _MAX_ITEMS else []
            return [*map(_sanitize, value[:_MAX_ITEMS]), *rest]
    return value
