"""Organizations and their API keys."""

import time
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from spacebox.model.accounts import ApiKey, Caller, Organization, OrganizationLimits
from spacebox.model.ids import new_id
from spacebox.store import pruning
from spacebox.store.database import Transaction, among
from spacebox.store.queries import audit
from spacebox.store.tables import api_keys, organizations

_LIMITS_JSON = TypeAdapter(OrganizationLimits)
# Built once, because each request runs them and building costs more than running.
_CALLER = (
    sa.select(organizations, api_keys.c.admin, api_keys.c.id.label("key_id"))
    .join(api_keys)
    .where(api_keys.c.hash == sa.bindparam("hash"), api_keys.c.revoked_at.is_(None))
)
_IS_VALID = sa.select(api_keys.c.id).where(
    api_keys.c.id == sa.bindparam("id"), api_keys.c.revoked_at.is_(None)
)
_LIMITS = sa.select(organizations.c.limits).where(organizations.c.id == sa.bindparam("id"))


def caller(tx: Transaction, key_hash: str) -> Caller | None:
    row = tx.execute(_CALLER, {"hash": key_hash}).first()
    return Caller(_organization(row), row.admin, row.key_id) if row else None


def limits(tx: Transaction, organization_id: str) -> OrganizationLimits:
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


def add_organization(tx: Transaction, name: str, limits: OrganizationLimits) -> Organization:
    new = Organization(new_id("org"), name, time.time(), limits)
    stored = _LIMITS_JSON.dump_python(limits)
    row = {"id": new.id, "name": name, "created_at": new.created_at, "limits": stored}
    tx.execute(organizations.insert(), row)
    audit.record(tx, new.id, "organization.create", name, **stored)
    return new


def ensure_organization(tx: Transaction, name: str) -> str:
    return organization_id(tx, name) or add_organization(tx, name, OrganizationLimits()).id


def set_limits(tx: Transaction, organization_id: str, limits: OrganizationLimits) -> None:
    update = organizations.update().filter_by(id=organization_id)
    tx.execute(update.values(limits=_LIMITS_JSON.dump_python(limits)))


def add_key(
    tx: Transaction, organization: str, name: str, key_hash: str, admin: bool = False
) -> ApiKey:
    """Add a key, creating its organization if that is new."""
    owner = ensure_organization(tx, organization)
    key = ApiKey(
        id=new_id("key"),
        organization=organization,
        name=name,
        admin=admin,
        created_at=time.time(),
        revoked_at=None,
    )
    row = {"id": key.id, "organization_id": owner, "name": name, "hash": key_hash, "admin": admin}
    tx.execute(api_keys.insert().values(**row, created_at=key.created_at))
    audit.record(tx, owner, "key.create", key.id, name=name, admin=admin)
    return key


def keys(tx: Transaction, organization: str | None = None) -> list[ApiKey]:
    key, owner = api_keys.c, organizations.c.name.label("organization")
    query = sa.select(key.id, owner, key.name, key.admin, key.created_at, key.revoked_at)
    if organization is not None:
        query = query.where(owner == organization)
    rows = tx.execute(query.join(organizations).order_by(key.id))
    return [ApiKey(**row._mapping) for row in rows]


def revoke_key(tx: Transaction, key_id: str, organization: str | None = None) -> bool:
    query = sa.select(api_keys).filter_by(id=key_id)
    if organization is not None:
        query = query.filter_by(organization_id=organization_id(tx, organization))
    key = tx.execute(query).first()
    if key and key.revoked_at is None:
        tx.execute(api_keys.update().filter_by(id=key_id).values(revoked_at=time.time()))
        audit.record(tx, key.organization_id, "key.revoke", key_id, name=key.name)
    return key is not None


def revoked_among(tx: Transaction, key_ids: Collection[str]) -> set[str]:
    """A key whose row is gone counts as revoked."""
    valid = among(tx, api_keys.c.id, key_ids), api_keys.c.revoked_at.is_(None)
    return set(key_ids) - set(tx.scalars(sa.select(api_keys.c.id).where(*valid)))


def if_all_valid(tx: Transaction, key_ids: list[str]) -> list[str]:
    """Return the same keys, or no keys if any of them is revoked."""
    return key_ids if all(tx.scalar(_IS_VALID, {"id": each}) for each in key_ids) else []


def if_none_revoked_since(
    tx: Transaction, organization_id: str, start: float, end: float
) -> list[str]:
    """Return the keys that were valid between `start` and `end`, or no keys if any is revoked."""
    key = api_keys.c
    in_time = key.created_at <= end, sa.or_(key.revoked_at.is_(None), key.revoked_at >= start)
    query = sa.select(key.id, key.revoked_at).where(key.organization_id == organization_id)
    rows = tx.execute(query.where(*in_time)).all()
    return [] if any(row.revoked_at for row in rows) else [row.id for row in rows]


def prune_keys(tx: Transaction, revoked_before: float) -> int:
    return pruning.delete_batch(tx, api_keys, api_keys.c.revoked_at < revoked_before)


def _organization(row: Any) -> Organization:
    return Organization(row.id, row.name, row.created_at, _limits(row.limits))


def _limits(stored: Mapping[str, Any] | None) -> OrganizationLimits:
    """Ignore unknown limits, which a newer replica may have stored during an upgrade."""
    return _LIMITS_JSON.validate_python(stored or {})
