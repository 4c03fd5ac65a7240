"""The credentials that have a name."""

from dataclasses import dataclass

import sqlalchemy as sa

from spacebox.store.database import Transaction
from spacebox.store.tables import credentials, secret_names


@dataclass(frozen=True)
class Secret:
    credential_id: str
    name: str
    version: int
    labels: dict[str, str]
    created_at: float
    updated_at: float


_DESCRIBED = sa.select(
    *secret_names.c["credential_id", "name", "version", "labels"],
    *credentials.c["created_at", "updated_at"],
).join_from(secret_names, credentials)


def insert(
    tx: Transaction, organization_id: str, credential_id: str, name: str, labels: dict[str, str]
) -> None:
    row = {"credential_id": credential_id, "name": name, "version": 1, "labels": labels}
    tx.execute(secret_names.insert(), row | {"organization_id": organization_id})


def find(tx: Transaction, organization_id: str, key: str, *, by_id: bool = False) -> Secret | None:
    column = secret_names.c.credential_id if by_id else secret_names.c.name
    query = _DESCRIBED.where(secret_names.c.organization_id == organization_id, column == key)
    row = tx.execute(query).first()
    return Secret(*row) if row else None


def page(tx: Transaction, organization_id: str, after: str, limit: int) -> list[Secret]:
    query = _DESCRIBED.where(
        secret_names.c.organization_id == organization_id, secret_names.c.name > after
    )
    return [Secret(*row) for row in tx.execute(query.order_by(secret_names.c.name).limit(limit))]


def relabel(tx: Transaction, credential_id: str, labels: dict[str, str]) -> None:
    named = secret_names.c.credential_id == credential_id
    tx.execute(secret_names.update().where(named).values(labels=labels))
