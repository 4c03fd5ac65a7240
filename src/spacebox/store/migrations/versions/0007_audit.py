"""The audit trail, and the keys that hold each sandbox's token."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    owner = sa.ForeignKey(
        "organizations.id", name="fk_audit_events_organization_id", ondelete="CASCADE"
    )
    op.create_table(
        "audit_events",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("organization_id", sa.Text(), owner, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("action", "actor")),
        *(sa.Column(name, sa.Text()) for name in ("key_id", "request_id", "sandbox_id", "target")),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("tally", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="pk_audit_events"),
    )
    for columns in (["organization_id", "id"], ["sandbox_id", "organization_id", "id"]):
        op.create_index(f"ix_audit_events_{'_'.join(columns)}", "audit_events", columns)
    tallied = sa.text("tally IS NOT NULL")
    op.create_index(
        "ix_audit_events_tally",
        "audit_events",
        ["tally"],
        sqlite_where=tallied,
        postgresql_where=tallied,
    )
    sandbox = sa.ForeignKey("sandboxes.id", name="fk_token_holders_sandbox_id", ondelete="CASCADE")
    op.create_table(
        "token_holders",
        sa.Column("sandbox_id", sa.Text(), sandbox, nullable=False),
        sa.Column("key_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("sandbox_id", "key_id", name="pk_token_holders"),
    )
    # Any key may have been given their tokens, so the next to ask must not be taken for the first.
    op.execute("INSERT INTO token_holders (sandbox_id, key_id) SELECT id, 'unknown' FROM sandboxes")
