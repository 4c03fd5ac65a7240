"""Each sandbox's network policy."""

import sqlalchemy as sa

from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.store.database import Transaction
from spacebox.store.queries import credentials
from spacebox.store.tables import network_policies

_BY_SANDBOX = sa.select(network_policies.c.policy).where(
    network_policies.c.sandbox_id == sa.bindparam("sandbox_id")
)


def get(tx: Transaction, sandbox_id: str) -> NetworkPolicy:
    stored = tx.scalar(_BY_SANDBOX, {"sandbox_id": sandbox_id})
    return NetworkPolicy.model_validate(stored) if stored else DENY_ALL


def put(tx: Transaction, sandbox_id: str, policy: NetworkPolicy) -> None:
    tx.execute(network_policies.delete().where(network_policies.c.sandbox_id == sandbox_id))
    tx.execute(network_policies.insert(), {"sandbox_id": sandbox_id, "policy": policy.as_json()})
    credentials.set_uses(tx, sandbox_id, policy.reference_ids)
