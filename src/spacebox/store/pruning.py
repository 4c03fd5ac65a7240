"""Deletes in batches, so that no statement times out and no request waits long behind one."""

import sqlalchemy as sa

from spacebox.store.database import Transaction

BATCH = 500


def batch_of(table: sa.Table, *conditions: sa.ColumnElement[bool]) -> sa.Delete:
    key = table.primary_key.columns
    chosen = sa.select(*key).where(*conditions).limit(BATCH).correlate(None)
    return table.delete().where(sa.tuple_(*key).in_(chosen))


def delete_batch(tx: Transaction, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
    """Return how many rows were deleted. Fewer than BATCH means that none is left."""
    return tx.execute(batch_of(table, *conditions)).rowcount
