"""Stored secrets (always sealed), their names, and the sandboxes that use them."""

import time
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa

from spacebox.model.audit import SERVER
from spacebox.model.records import Credential
from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.queries import audit
from spacebox.store.tables import credential_uses, credentials, secret_names

_DESCRIBED = sa.select(*(credentials.c[each.name] for each in fields(Credential)))
_LIVE = credentials.c.sealed.is_not(None)
_UNUSED_EPHEMERAL = (
    credentials.c.ephemeral,
    credentials.c.id.not_in(sa.select(credential_uses.c.credential_id)),
)
_NAMED = sa.select(
    *secret_names.c["credential_id", "name", "version", "labels"],
    *credentials.c["created_at", "updated_at"],
).join_from(secret_names, credentials)


@dataclass(frozen=True)
class Secret:
    credential_id: str
    name: str
    version: int
    labels: dict[str, str]
    created_at: float
    updated_at: float


def insert(tx: Transaction, credential: Credential, fingerprint: str, sealed: bytes) -> None:
    row = {
        "id": credential.id,
        "organization_id": credential.organization_id,
        "request_id": credential.request_id,
        "hosts": credential.hosts,
        "ephemeral": credential.ephemeral,
        "created_at": credential.created_at,
        "updated_at": credential.updated_at,
        "fingerprint": fingerprint,
        "sealed": sealed,
    }
    tx.execute(credentials.insert(), row)
    details: dict[str, Any] = {"hosts": credential.hosts, "ephemeral": credential.ephemeral}
    audit.record(tx, credential.organization_id, "credential.create", credential.id, **details)


def by_request(
    tx: Transaction, organization_id: str, request_id: str
) -> tuple[Credential, str] | None:
    """Return the credential and its fingerprint, even if it was deleted."""
    query = _DESCRIBED.add_columns(credentials.c.fingerprint).filter_by(
        organization_id=organization_id, request_id=request_id
    )
    if row := tx.execute(query).first():
        columns = dict(row._mapping)
        fingerprint = columns.pop("fingerprint")
        return Credential(**columns), fingerprint
    return None


def get(tx: Transaction, organization_id: str, credential_id: str) -> Credential | None:
    query = _DESCRIBED.filter_by(organization_id=organization_id, id=credential_id).where(_LIVE)
    row = tx.execute(query).first()
    return Credential(**row._mapping) if row else None


def page(tx: Transaction, organization_id: str, before: str | None, limit: int) -> list[Credential]:
    query = _DESCRIBED.filter_by(organization_id=organization_id).where(_LIVE)
    if before:
        query = query.where(credentials.c.id < before)
    rows = tx.execute(query.order_by(credentials.c.id.desc()).limit(limit))
    return [Credential(**row._mapping) for row in rows]


def count(tx: Transaction, organization_id: str) -> int:
    owned = credentials.c.organization_id == organization_id
    return tx.execute(sa.select(sa.func.count()).where(owned, _LIVE)).scalar_one()


def reseal(tx: Transaction, credential_id: str, sealed: bytes | None) -> None:
    update = credentials.update().where(credentials.c.id == credential_id)
    tx.execute(update.values(sealed=sealed, updated_at=time.time()))
    _audit(tx, "credential.rotate" if sealed else "credential.delete", [credential_id])
    named = secret_names.c.credential_id == credential_id
    if sealed is None:
        tx.execute(secret_names.delete().where(named))
    else:
        tx.execute(secret_names.update().where(named).values(version=secret_names.c.version + 1))


def used_by(tx: Transaction, sandbox_id: str) -> dict[str, bytes]:
    query = sa.select(credentials.c.id, credentials.c.sealed).join(credential_uses)
    rows = tx.execute(query.where(credential_uses.c.sandbox_id == sandbox_id, _LIVE))
    return {row.id: row.sealed for row in rows}


def sealed(tx: Transaction, organization_id: str, ids: Collection[str]) -> dict[str, bytes]:
    query = sa.select(credentials.c.id, credentials.c.sealed).where(
        credentials.c.id.in_(ids), _LIVE
    )
    return {
        row.id: row.sealed for row in tx.execute(query.filter_by(organization_id=organization_id))
    }


def users_of(tx: Transaction, credential_id: str) -> list[str]:
    query = sa.select(credential_uses.c.sandbox_id)
    return list(tx.scalars(query.where(credential_uses.c.credential_id == credential_id)))


def set_uses(tx: Transaction, sandbox_id: str, credential_ids: Collection[str]) -> None:
    """Replace a sandbox's credentials. An ephemeral one is deleted when its last use ends."""
    own = credential_uses.delete().where(credential_uses.c.sandbox_id == sandbox_id)
    before = list(tx.scalars(own.returning(credential_uses.c.credential_id)))
    for each in credential_ids:
        tx.execute(credential_uses.insert(), {"sandbox_id": sandbox_id, "credential_id": each})
    _audit(tx, "credential.bind", set(credential_ids).difference(before), sandbox_id)
    _audit(tx, "credential.unbind", set(before).difference(credential_ids), sandbox_id)
    if before:
        release(tx, before)


def release(tx: Transaction, credential_ids: Collection[str]) -> None:
    """Delete the ephemeral credentials among these that no sandbox uses."""
    _delete_unused(
        tx, credentials.delete().where(credentials.c.id.in_(credential_ids), *_UNUSED_EPHEMERAL)
    )


def prune(tx: Transaction, before: float) -> int:
    """Delete old ephemeral credentials that were never used."""
    return _delete_unused(
        tx, pruning.batch_of(credentials, credentials.c.created_at < before, *_UNUSED_EPHEMERAL)
    )


def prune_deleted(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, credentials, ~_LIVE, credentials.c.updated_at < before)


def add_name(
    tx: Transaction, organization_id: str, credential_id: str, name: str, labels: dict[str, str]
) -> None:
    row = {"credential_id": credential_id, "name": name, "version": 1, "labels": labels}
    tx.execute(secret_names.insert(), row | {"organization_id": organization_id})


def find_named(
    tx: Transaction, organization_id: str, key: str, *, by_id: bool = False
) -> Secret | None:
    column = secret_names.c.credential_id if by_id else secret_names.c.name
    query = _NAMED.where(secret_names.c.organization_id == organization_id, column == key)
    row = tx.execute(query).first()
    return Secret(**row._mapping) if row else None


def page_named(tx: Transaction, organization_id: str, after: str, limit: int) -> list[Secret]:
    query = _NAMED.where(
        secret_names.c.organization_id == organization_id, secret_names.c.name > after
    )
    return [
        Secret(**row._mapping)
        for row in tx.execute(query.order_by(secret_names.c.name).limit(limit))
    ]


def relabel(tx: Transaction, credential_id: str, labels: dict[str, str]) -> None:
    named = secret_names.c.credential_id == credential_id
    tx.execute(secret_names.update().where(named).values(labels=labels))


def _delete_unused(tx: Transaction, delete: sa.Delete) -> int:
    gone = tx.execute(
        delete.returning(credentials.c.organization_id, credentials.c.id, _LIVE)
    ).all()
    for owner, credential_id, was_live in gone:
        if was_live:
            audit.record(tx, owner, "credential.delete", credential_id, by=SERVER)
    return len(gone)


def _audit(
    tx: Transaction, action: str, ids: Collection[str], sandbox_id: str | None = None
) -> None:
    if ids:
        query = sa.select(credentials.c.organization_id, credentials.c.id)
        for owner, credential_id in tx.execute(query.where(credentials.c.id.in_(ids))).all():
            audit.record(tx, owner, action, credential_id, sandbox_id=sandbox_id)
