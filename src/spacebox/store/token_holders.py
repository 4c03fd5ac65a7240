"""Which keys were given each sandbox's token, by which E2B's SDKs run commands."""

import sqlalchemy as sa

from spacebox.store.tables import token_holders
from spacebox.store.transaction import Transaction

# Built once: each of E2B's commands runs it.
_OF = (
    sa.select(token_holders.c.key_id)
    .where(token_holders.c.sandbox_id == sa.bindparam("sandbox_id"))
    .order_by(token_holders.c.key_id)
)


def of(tx: Transaction, sandbox_id: str) -> list[str]:
    return list(tx.scalars(_OF, {"sandbox_id": sandbox_id}))


def add(tx: Transaction, sandbox_id: str, key_id: str) -> None:
    tx.execute(token_holders.insert(), {"sandbox_id": sandbox_id, "key_id": key_id})
