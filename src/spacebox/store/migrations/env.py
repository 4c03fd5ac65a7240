"""Alembic's entry point. `open_database` passes the connection in."""

import sqlalchemy as sa
from alembic import context

from spacebox.store.tables import metadata

_COLLATED_BY_LOCALE = sa.text(
    "SELECT table_name, column_name FROM information_schema.columns"
    " WHERE table_schema = current_schema() AND data_type = 'text' AND collation_name IS NULL"
)


def _sort_text_bytewise(tx: sa.Connection) -> None:
    """Sort text as SQLite and Python do. A locale would reorder ids and page cursors."""
    for table, column in tx.execute(_COLLATED_BY_LOCALE).all():
        if table in metadata.tables:
            tx.exec_driver_sql(f'ALTER TABLE "{table}" ALTER "{column}" TYPE text COLLATE "C"')


connection = context.config.attributes["connection"]
context.configure(connection=connection, render_as_batch=True, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
    if connection.dialect.name == "postgresql":
        _sort_text_bytewise(connection)
