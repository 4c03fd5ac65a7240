"""The ports of each sandbox that can be reached from outside."""

from collections.abc import Collection

import sqlalchemy as sa

from spacebox.model.records import Exposure
from spacebox.store.database import Transaction, among
from spacebox.store.tables import exposures


def of(tx: Transaction, sandbox_id: str) -> list[Exposure]:
    query = sa.select(exposures).filter_by(sandbox_id=sandbox_id).order_by(exposures.c.port)
    return [Exposure(**row._mapping) for row in tx.execute(query)]


def count_open(tx: Transaction, sandbox_id: str) -> int:
    query = sa.select(sa.func.count()).where(exposures.c.sandbox_id == sandbox_id, exposures.c.open)
    return tx.execute(query).scalar_one()


def inherit_restrictions(tx: Transaction, parent_id: str, child_id: str) -> None:
    """Copy the parent's closed and private ports to the child, with new nonces."""
    nonce = sa.literal(f"{child_id}:") + sa.cast(exposures.c.port, sa.Text)
    own = {"sandbox_id": sa.literal(child_id), "nonce": nonce}
    columns = [own.get(column.name, column) for column in exposures.c]
    rows = sa.select(*columns).where(exposures.c.sandbox_id == parent_id, ~exposures.c.public)
    tx.execute(exposures.insert().from_select(list(exposures.c), rows))


def get(tx: Transaction, sandbox_id: str, port: int) -> Exposure | None:
    row = tx.execute(sa.select(exposures).filter_by(sandbox_id=sandbox_id, port=port)).first()
    return Exposure(**row._mapping) if row else None


def get_many(
    tx: Transaction, ports: Collection[tuple[str, int]]
) -> dict[tuple[str, int], Exposure]:
    """Return exposures by sandbox id and port. The result may include more than were asked for."""
    of_sandboxes = among(tx, exposures.c.sandbox_id, {sandbox_id for sandbox_id, _ in ports})
    numbers = among(tx, sa.cast(exposures.c.port, sa.Text), {str(port) for _, port in ports})
    rows = tx.execute(sa.select(exposures).where(of_sandboxes, numbers))
    return {(row.sandbox_id, row.port): Exposure(**row._mapping) for row in rows}


def put(tx: Transaction, exposure: Exposure) -> None:
    delete(tx, exposure)
    row = {
        "sandbox_id": exposure.sandbox_id,
        "port": exposure.port,
        "protocol": exposure.protocol,
        "public": exposure.public,
        "open": exposure.open,
        "nonce": exposure.nonce,
        "created_at": exposure.created_at,
        "updated_at": exposure.updated_at,
    }
    tx.execute(exposures.insert(), row)


def delete_closed(tx: Transaction, sandbox_id: str, kept: int) -> None:
    """Delete the rows of closed ports, except the latest `kept`."""
    closed = exposures.c.sandbox_id == sandbox_id, ~exposures.c.open
    latest = sa.select(exposures.c.port).where(*closed).order_by(exposures.c.updated_at.desc())
    ports = list(tx.scalars(latest.limit(kept)))
    tx.execute(exposures.delete().where(*closed, exposures.c.port.not_in(ports)))


def delete(tx: Transaction, exposure: Exposure) -> None:
    tx.execute(exposures.delete().filter_by(sandbox_id=exposure.sandbox_id, port=exposure.port))
