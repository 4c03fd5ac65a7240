"""The warm pools that an administrator has asked for: at most one for a template and a shape."""

import sqlalchemy as sa
from pydantic import TypeAdapter

from spacebox.model.records import Pool
from spacebox.store.database import Transaction
from spacebox.store.tables import warm_pools

_POOL = TypeAdapter(Pool)


def list_all(tx: Transaction) -> list[Pool]:
    stored = tx.scalars(sa.select(warm_pools.c.pool).order_by(warm_pools.c.id))
    return [_POOL.validate_python(each) for each in stored]


def put(tx: Transaction, pool: Pool) -> None:
    delete(tx, pool.id)
    tx.execute(warm_pools.insert(), {"id": pool.id, "pool": _POOL.dump_python(pool, mode="json")})


def delete(tx: Transaction, pool_id: str) -> bool:
    return tx.execute(warm_pools.delete().where(warm_pools.c.id == pool_id)).rowcount == 1
