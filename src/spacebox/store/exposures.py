"""The ports of each sandbox that can be reached from outside."""

import sqlalchemy as sa

from spacebox.model.records import Exposure
from spacebox.store.database import Transaction
from spacebox.store.tables import exposures


def of(tx: Transaction, sandbox_id: str) -> list[Exposure]:
    query = sa.select(exposures).filter_by(sandbox_id=sandbox_id).order_by(exposures.c.port)
    return [Exposure(**row._mapping) for row in tx.execute(query)]


def get(tx: Transaction, sandbox_id: str, port: int) -> Exposure | None:
    row = tx.execute(sa.select(exposures).filter_by(sandbox_id=sandbox_id, port=port)).first()
    return Exposure(**row._mapping) if row else None


def put(tx: Transaction, exposure: Exposure) -> None:
    forget(tx, exposure)
    tx.execute(exposures.insert(), vars(exposure))


def forget(tx: Transaction, exposure: Exposure) -> None:
    tx.execute(exposures.delete().filter_by(sandbox_id=exposure.sandbox_id, port=exposure.port))
