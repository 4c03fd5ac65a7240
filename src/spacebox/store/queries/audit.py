"""The audit trail. An event is written in the transaction that does what it tells of."""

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

# A filter that matches little must not hold the database up, so a page looks no further.
SCANNED = 20_000
_REDATED_SECONDS = 60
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
    """`details` are ids, names and numbers: never a command, an environment or a header."""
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
        "request_id": _tame(actor.request_id),
        "sandbox_id": sandbox_id,
        "target": _tame(target),
        "details": _tame(details),
        "tally": tally,
    }
    tx.execute(_INSERT, row)


def record_use(tx: Transaction, use: CredentialUse) -> None:
    """One event for each run of a VM, credential and host. Its count only ever rises."""
    tally = f"{use.tally} {use.credential_id} {use.host}"
    details: dict[str, Any] = {"host": use.host, "requests": use.requests}
    details |= {"first_at": use.first_at, "last_at": use.last_at}
    sandbox_id = use.user_id if is_id("sbx", use.user_id) else None
    details |= {} if sandbox_id else {"build_id": use.user_id}
    if known := tx.execute(_EVENTS.where(audit_events.c.tally == tally)).first():
        if use.requests > known.details["requests"]:
            changes: dict[str, Any] = {"details": _tame(details)}
            if known.time < time.time() - _REDATED_SECONDS:  # So that `since` finds recent use.
                changes |= {"id": new_id(_PREFIX), "time": time.time()}
            tx.execute(audit_events.update().filter_by(id=known.id).values(changes))
    # A database that was restored from a backup may not know the organization.
    elif tx.scalar(sa.select(organizations.c.id).filter_by(id=use.organization_id)):
        what = use.organization_id, "credential.use", use.credential_id
        record(tx, *what, sandbox_id=sandbox_id, by=Actor("gateway"), tally=tally, **details)


def page(
    tx: Transaction, organization_id: str, only: AuditFilter, before: str | None, limit: int
) -> tuple[list[AuditEvent], str | None]:
    """The newest first, and the `before` of the next page unless this is the last."""
    event = audit_events.c
    indexed = [event.organization_id == organization_id]
    indexed += [event.sandbox_id == only.sandbox_id] if only.sandbox_id else []
    indexed += [event.id < before] if before else []
    indexed += [] if only.since is None else [event.id >= least_id_at(_PREFIX, only.since)]
    indexed += [] if only.until is None else [event.id < least_id_at(_PREFIX, only.until)]
    newest_first = event.id.desc()
    ids = sa.select(event.id).where(*indexed).order_by(newest_first)
    floor: str | None = tx.scalar(ids.offset(SCANNED).limit(1))
    query = _EVENTS.where(*indexed, event.id >= (floor or ""))
    for name in ("actor", "key_id", "target"):
        if wanted := getattr(only, name):
            query = query.where(event[name] == wanted)
    if only.action:
        of_its_kind = event.action.startswith(f"{only.action}.", autoescape=True)
        query = query.where(sa.or_(event.action == only.action, of_its_kind))
    found = [AuditEvent(*row) for row in tx.execute(query.order_by(newest_first).limit(limit + 1))]
    return found[:limit], found[limit - 1].id if len(found) > limit else floor


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, audit_events, audit_events.c.id < least_id_at(_PREFIX, before))


def _tame(value: Any) -> Any:
    match value:
        case str():
            return storable(without_tokens(value)[:_MAX_TEXT])
        case dict():
            return {name: _tame(each) for name, each in value.items() if each is not None}
        case list() | tuple():
            rest = [f"and {len(value) - _MAX_ITEMS} more"] if len(value) > _MAX_ITEMS else []
            return [*map(_tame, value[:_MAX_ITEMS]), *rest]
    return value
