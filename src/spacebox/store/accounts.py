"""Organizations and their API keys."""

import time
from dataclasses import dataclass

import sqlalchemy as sa

from spacebox.model.ids import new_id
from spacebox.store.database import Transaction
from spacebox.store.tables import api_keys, organizations


@dataclass(frozen=True)
class ApiKey:
    id: str
    organization: str
    name: str
    created_at: float
    revoked_at: float | None


# Built once: each request runs it, and building costs more than running.
_OWNER = sa.select(api_keys.c.organization_id).where(
    api_keys.c.hash == sa.bindparam("hash"), api_keys.c.revoked_at.is_(None)
)


def owner_of(tx: Transaction, key_hash: str) -> str | None:
    return tx.execute(_OWNER, {"hash": key_hash}).scalar()


def organization_name(tx: Transaction, organization_id: str) -> str | None:
    name: str | None = tx.scalar(sa.select(organizations.c.name).filter_by(id=organization_id))
    return name


def organization_id(tx: Transaction, name: str) -> str | None:
    found: str | None = tx.scalar(sa.select(organizations.c.id).filter_by(name=name))
    return found


def add_key(tx: Transaction, organization: str, name: str, key_hash: str) -> ApiKey:
    """The organization is created if it is new."""
    now = time.time()
    owner = organization_id(tx, organization)
    if owner is None:
        owner = new_id("org")
        tx.execute(organizations.insert().values(id=owner, name=organization, created_at=now))
    key = ApiKey(new_id("key"), organization, name, now, None)
    row = {"id": key.id, "organization_id": owner, "name": name, "hash": key_hash}
    tx.execute(api_keys.insert().values(**row, created_at=now))
    return key


def keys(tx: Transaction) -> list[ApiKey]:
    key = api_keys.c
    query = sa.select(key.id, organizations.c.name, key.name, key.created_at, key.revoked_at)
    return [ApiKey(*row) for row in tx.execute(query.join(organizations).order_by(key.id))]


def revoke_key(tx: Transaction, key_id: str) -> bool:
    when = sa.func.coalesce(api_keys.c.revoked_at, time.time())
    update = api_keys.update().where(api_keys.c.id == key_id).values(revoked_at=when)
    return tx.execute(update).rowcount == 1
