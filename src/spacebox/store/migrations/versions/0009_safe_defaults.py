"""Safe defaults: nothing is deleted unasked, access can be revoked, and `env` is sealed."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    _sealed_env()
    _revocable_access()


def _revocable_access() -> None:
    """The defaults describe the rows that are there already."""
    for table, name, default in (
        ("sandboxes", "has_long_id", sa.false()),
        ("token_holders", "shared", sa.true()),
    ):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=default))
    op.add_column("session_tokens", sa.Column("key_id", sa.Text()))


def _sealed_env() -> None:
    """`store/sealing.py` does the rest, when a server starts."""
    op.add_column("sessions", sa.Column("sealed_env", sa.Text(), nullable=False, server_default=""))
    steps = op.create_table(
        "upgrade_steps",
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_upgrade_steps"),
    )
    op.bulk_insert(steps, [{"name": "seal_env"}, {"name": "erase_plain_env"}])
