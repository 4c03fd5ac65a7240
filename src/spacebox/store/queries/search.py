"""A search for sandboxes as SQL."""

from collections.abc import Iterator

import sqlalchemy as sa

from spacebox.model.sandbox.search import Search
from spacebox.store.database import Transaction
from spacebox.store.tables import sandboxes


def conditions(tx: Transaction, search: Search) -> Iterator[sa.ColumnElement[bool]]:
    key, value = _metadata_entry(tx)
    if search.states:
        yield sandboxes.c.state.in_(search.states)
    if search.text:
        own = sandboxes.c.id, sandboxes.c.name, sandboxes.c.template
        yield sa.or_(
            *(each.icontains(search.text, autoescape=True) for each in own),
            sa.exists().where(value.icontains(search.text, autoescape=True)).correlate(sandboxes),
        )
    for wanted_key, wanted_value in search.metadata:
        yield sa.exists().where(key == wanted_key, value == wanted_value).correlate(sandboxes)


def _metadata_entry(tx: Transaction) -> tuple[sa.ColumnElement[str], sa.ColumnElement[str]]:
    """As rows, since SQLite's JSON paths can't name every key."""
    key, value = sa.column("key", sa.Text), sa.column("value", sa.Text)
    if tx.dialect.name == "postgresql":
        entry = sa.func.json_each_text(sandboxes.c.labels).table_valued(key, value).c
        return entry.key, entry.value
    entry = sa.func.json_each(sandboxes.c.labels).table_valued(key, value, "type").c
    is_boolean = entry.type.in_(["true", "false"])
    return entry.key, sa.case((is_boolean, entry.type), else_=sa.cast(entry.value, sa.Text))
