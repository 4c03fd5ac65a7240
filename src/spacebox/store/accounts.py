"""Organizations and their API keys."""

import time
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from spacebox.model.accounts import ApiKey, Caller, Limits, Organization
from spacebox.model.ids import new_id
from spacebox.store.database import Transaction
from spacebox.store.tables import api_keys, organizations

_LIMIT_NAMES = [each.name for each in fields(Limits)]
# Built once: each request runs them, and building costs more than running.
_CALLER = (
    sa.select(organizations, api_keys.c.admin)
    .join(api_keys)
    .where(api_keys.c.hash == sa.bindparam("hash"), api_keys.c.revoked_at.is_(None))
)
_LIMITS = sa.select(organizations.c.limits).where(organizations.c.id == sa.bindparam("id"))


def caller(tx: Transaction, key_hash: str) -> Caller | None:
    row = tx.execute(_CALLER, {"hash": key_hash}).first()
    return Caller(_organization(row), row.admin) if row else None


def limits(tx: Transaction, organization_id: str) -> Limits:
    return _limits(tx.scalar(_LIMITS, {"id": organization_id}))


def organization_id(tx: Transaction, name: str) -> str | None:
    found: str | None = tx.scalar(sa.select(organizations.c.id).filter_by(name=name))
    return found


def organization(tx: Transaction, name: str) -> Organization | None:
    row = tx.execute(sa.select(organizations).filter_by(name=name)).first()
    return _organization(row) if row else None


def all_organizations(tx: Transaction) -> list[Organization]:
    rows = tx.execute(sa.select(organizations).order_by(organizations.c.id))
    return [_organization(row) for row in rows]


def add_organization(tx: Transaction, name: str, limits: Limits) -> Organization:
    new = Organization(new_id("org"), name, time.time(), limits)
    tx.execute(organizations.insert(), vars(new) | {"limits": vars(limits)})
    return new


def set_limits(tx: Transaction, organization_id: str, limits: Limits) -> None:
    tx.execute(organizations.update().filter_by(id=organization_id).values(limits=vars(limits)))


def add_key(
    tx: Transaction, organization: str, name: str, key_hash: str, admin: bool = False
) -> ApiKey:
    """The organization is created if it is new."""
    owner = organization_id(tx, organization) or add_organization(tx, organization, Limits()).id
    key = ApiKey(new_id("key"), organization, name, admin, time.time(), None)
    row = {"id": key.id, "organization_id": owner, "name": name, "hash": key_hash, "admin": admin}
    tx.execute(api_keys.insert().values(**row, created_at=key.created_at))
    return key


def keys(tx: Transaction, organization: str | None = None) -> list[ApiKey]:
    key, owner = api_keys.c, organizations.c.name
    query = sa.select(key.id, owner, key.name, key.admin, key.created_at, key.revoked_at)
    if organization is not None:
        query = query.where(owner == organization)
    return [ApiKey(*row) for row in tx.execute(query.join(organizations).order_by(key.id))]


def revoke_key(tx: Transaction, key_id: str, organization: str | None = None) -> bool:
    when = sa.func.coalesce(api_keys.c.revoked_at, time.time())
    update = api_keys.update().filter_by(id=key_id).values(revoked_at=when)
    if organization is not None:
        update = update.filter_by(organization_id=organization_id(tx, organization))
    return tx.execute(update).rowcount == 1


def _organization(row: Any) -> Organization:
    return Organization(row.id, row.name, row.created_at, _limits(row.limits))


def _limits(stored: Mapping[str, Any] | None) -> Limits:
    """During an upgrade, a newer replica may have stored limits that this one doesn't know."""
    return Limits(*map((stored or {}).get, _LIMIT_NAMES))
