"""Volumes, the holds on them, and the mounts of sandboxes and snapshots."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def _child_of(table: str, name: str, parent: str) -> sa.Column[str]:
    key = sa.ForeignKey(parent, name=f"fk_{table}_{name}", ondelete="CASCADE")
    return sa.Column(name, sa.Text(), key, nullable=False)


def upgrade() -> None:
    op.add_column(
        "sandboxes", sa.Column("internal", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    for table in ("sandboxes", "snapshots"):
        op.add_column(table, sa.Column("volumes", sa.JSON()))
    op.create_table(
        "volumes",
        sa.Column("id", sa.Text(), nullable=False),
        _child_of("volumes", "organization_id", "organizations.id"),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size_mib", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("issued_version", sa.BigInteger(), nullable=False),
        sa.Column("used_bytes", sa.BigInteger(), nullable=False),
        sa.Column("released_at", sa.Double()),
        sa.Column("node_id", sa.Text()),
        sa.Column("writer_id", sa.Text()),
        sa.Column("writer_since", sa.BigInteger(), nullable=False),
        sa.Column("writes_lost_since", sa.Double()),
        sa.Column("writes_lost_until", sa.Double()),
        sa.Column("deleted_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="pk_volumes"),
    )
    op.create_index("ix_volumes_state", "volumes", ["state"])
    op.create_index("ix_volumes_organization_id_name", "volumes", ["organization_id", "name"])
    op.create_table(
        "volume_holds",
        _child_of("volume_holds", "sandbox_id", "sandboxes.id"),
        _child_of("volume_holds", "volume_id", "volumes.id"),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("mode", sa.Text(), nullable=False),
        sa.Column("writes", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("sandbox_id", "volume_id", name="pk_volume_holds"),
    )
    op.create_index("ix_volume_holds_volume_id_writes", "volume_holds", ["volume_id", "writes"])
