"""Snapshots, lifetimes and warm pools."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # An older sandbox was promised no limit, and an empty lifetime has none.
    op.add_column(
        "sandboxes", sa.Column("lifetime", sa.JSON(), nullable=False, server_default="{}")
    )
    op.add_column("sandboxes", sa.Column("snapshot_id", sa.Text(), nullable=True))
    for clock in ("accessed", "commanded", "guest_active", "woke", "slept", "snapshotted"):
        op.add_column(
            "sandboxes", sa.Column(clock, sa.Double(), nullable=False, server_default="0")
        )
    op.add_column(
        "operations", sa.Column("arguments", sa.JSON(), nullable=False, server_default="{}")
    )
    owner = sa.ForeignKey(
        "organizations.id", name="fk_snapshots_organization_id", ondelete="CASCADE"
    )
    op.create_table(
        "snapshots",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("organization_id", sa.Text(), owner, nullable=False),
        sa.Column("sandbox_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=True),
        sa.Column("template", sa.Text(), nullable=False),
        sa.Column("template_digest", sa.Text(), nullable=True),
        sa.Column("shape", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("has_memory", sa.Boolean(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=True),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("heritage", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_snapshots"),
    )
    op.create_index("ix_snapshots_organization_id_id", "snapshots", ["organization_id", "id"])
    op.create_index("ix_snapshots_sandbox_id", "snapshots", ["sandbox_id"])
    op.create_index("ix_snapshots_state", "snapshots", ["state"])
    op.create_table(
        "warm_pools",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("pool", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_warm_pools"),
    )
