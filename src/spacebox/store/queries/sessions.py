"""Sessions, and the tokens that let a client attach to one."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from spacebox.model.records import Session
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import WatchTarget
from spacebox.model.sandbox.spec import Port
from spacebox.store import pruning
from spacebox.store.database import Transaction, among
from spacebox.store.tables import session_tokens, sessions

_TARGET: TypeAdapter[Command | WatchTarget | Port] = TypeAdapter(Command | WatchTarget | Port)
_COLUMNS = sessions.c.keys()
# Built once: each command runs these, and building costs more than running.
_INSERT = sessions.insert()
_INSERT_TOKEN = session_tokens.insert()
_THIS = sessions.c.id == sa.bindparam("this"), sessions.c.sandbox_id == sa.bindparam("of")
_BY_ID = sa.select(sessions).where(*_THIS)
_UPDATE = sessions.update().where(*_THIS)
_BY_TOKEN = (
    sa.select(sessions, session_tokens.c.key_id, session_tokens.c.expires_at)
    .join(session_tokens)
    .where(
        session_tokens.c.hash == sa.bindparam("hash"),
        session_tokens.c.expires_at > sa.bindparam("now"),
    )
)


def insert(tx: Transaction, session: Session) -> None:
    tx.execute(_INSERT, vars(session) | {"target": _TARGET.dump_python(session.target)})


def get(tx: Transaction, sandbox_id: str, session_id: str) -> Session | None:
    return _session(tx.execute(_BY_ID, {"this": session_id, "of": sandbox_id}).first())


def exists(tx: Transaction, session_id: str) -> bool:
    return bool(tx.scalar(sa.select(sessions.c.id).where(sessions.c.id == session_id).limit(1)))


def latest_started(tx: Transaction, sandbox_id: str, limit: int) -> list[Session]:
    """Those of processes, which alone travel with a snapshot."""
    query = _of(sandbox_id, "proc", "term").where(sessions.c.started)
    rows = tx.execute(query.order_by(sessions.c.updated_at.desc()).limit(limit))
    return [session for row in rows if (session := _session(row))]


def revoked_terminals(tx: Transaction, sandbox_id: str) -> list[str]:
    query = _of(sandbox_id, "term").where(sessions.c.revoked).with_only_columns(sessions.c.id)
    return list(tx.scalars(query))


def inherit(tx: Transaction, sandbox_id: str, inherited: list[Session]) -> None:
    for session in inherited:
        if get(tx, sandbox_id, session.id) is None:
            insert(tx, replace(session, sandbox_id=sandbox_id, updated_at=time.time()))


def get_many(tx: Transaction, sandbox_id: str, ids: Collection[str]) -> list[Session]:
    query = sa.select(sessions).where(sessions.c.sandbox_id == sandbox_id, sessions.c.id.in_(ids))
    return [s for row in tx.execute(query.order_by(sessions.c.id)) if (s := _session(row))]


def page(
    tx: Transaction, sandbox_id: str, prefixes: list[str], before: str | None, limit: int
) -> list[Session]:
    """The newest first. `before` is the UUID of an id, since that is what sorts by age."""
    age = sa.func.substr(sessions.c.id, sa.func.length(sessions.c.id) - 35)
    query = _of(sandbox_id, *prefixes).where(*[age < before] if before else [])
    return [
        s for row in tx.execute(query.order_by(age.desc()).limit(limit)) if (s := _session(row))
    ]


def record_attach(tx: Transaction, session: Session) -> None:
    """A command's environment may hold secrets, and is not needed again."""
    changes: dict[str, Any] = {"started": True, "updated_at": time.time(), "sealed_env": ""}
    changes["reconnects"] = session.reconnects + session.started
    tx.execute(_UPDATE, changes | {"this": session.id, "of": session.sandbox_id})


def revoke(tx: Transaction, session: Session) -> None:
    changes = {"revoked": True, "updated_at": time.time()}
    tx.execute(_UPDATE, changes | {"this": session.id, "of": session.sandbox_id})
    own = {"session_id": session.id, "sandbox_id": session.sandbox_id}
    tx.execute(session_tokens.delete().filter_by(**own))


def add_token(
    tx: Transaction, session: Session, token_hash: str, expires_at: float, key_id: str | None
) -> None:
    row = {
        "hash": token_hash,
        "session_id": session.id,
        "sandbox_id": session.sandbox_id,
        "expires_at": expires_at,
        "key_id": key_id,
    }
    tx.execute(_INSERT_TOKEN, row)


def by_token(tx: Transaction, token_hash: str) -> tuple[Session, str | None, float] | None:
    """Its session, the key that obtained it, and when it expires."""
    row = tx.execute(_BY_TOKEN, {"hash": token_hash, "now": time.time()}).first()
    return (session, row.key_id, row.expires_at) if row and (session := _session(row)) else None


def revoked_among(tx: Transaction, ids: Collection[str]) -> list[tuple[str, str]]:
    """Each after its sandbox's id."""
    query = sa.select(sessions.c.sandbox_id, sessions.c.id).where(sessions.c.revoked)
    rows = tx.execute(query.where(among(tx, sessions.c.id, ids)))
    return [(row.sandbox_id, row.id) for row in rows]


def touch(tx: Transaction, sandbox_id: str, ids: Collection[str]) -> None:
    update = sessions.update().where(sessions.c.sandbox_id == sandbox_id, sessions.c.id.in_(ids))
    tx.execute(update.values(updated_at=time.time()))


def prune(tx: Transaction, before: float, spared_sandboxes: Collection[str]) -> int:
    spared = among(tx, sessions.c.sandbox_id, spared_sandboxes)
    return pruning.delete_batch(tx, sessions, sessions.c.updated_at < before, ~spared)


def prune_tokens(tx: Transaction, now: float) -> int:
    return pruning.delete_batch(tx, session_tokens, session_tokens.c.expires_at < now)


def _session(row: Any) -> Session | None:
    if row is None:
        return None
    own: dict[str, Any] = {name: getattr(row, name) for name in _COLUMNS}
    own["target"] = _TARGET.validate_python(row.target)
    return Session(**own)


def _of(sandbox_id: str, *prefixes: str) -> sa.Select[Any]:
    kinds = (sessions.c.id.startswith(prefix) for prefix in prefixes)
    return sa.select(sessions).where(sessions.c.sandbox_id == sandbox_id, sa.or_(*kinds))
