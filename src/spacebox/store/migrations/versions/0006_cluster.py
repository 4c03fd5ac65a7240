"""Many machines and many tenants: nodes, leases, where each sandbox is, and limits."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    _add("organizations", sa.Column("limits", sa.JSON()))
    # Every key could do everything so far.
    _add("api_keys", sa.Column("admin", sa.Boolean(), nullable=False, server_default=sa.true()))
    _add("operations", sa.Column("runner", sa.Text()))
    _add("operations", sa.Column("attempt", sa.Integer(), nullable=False, server_default="0"))
    _add("snapshots", sa.Column("compatibility", sa.Text()))
    _add(
        "sandboxes",
        sa.Column("node_id", sa.Text()),
        sa.Column("generation", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("durable_id", sa.Text()),
        sa.Column("at_rest", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("displaced", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("recovered_from", sa.Double()),
    )
    for column in ("node_id", "durable_id", "displaced", "ephemeral"):
        op.create_index(f"ix_sandboxes_{column}", "sandboxes", [column])
    op.create_table(
        "nodes",
        *(
            sa.Column(name, sa.Text(), nullable=False)
            for name in ("id", "name", "state", "accelerator", "compatibility")
        ),
        sa.Column("info", sa.JSON(), nullable=False),
        *(sa.Column(name, sa.Boolean(), nullable=False) for name in ("networked", "crowded")),
        *(
            sa.Column(name, sa.Integer(), nullable=False)
            for name in ("vcpu", "memory_mib", "used_vcpu", "used_memory_mib", "used_sandboxes")
        ),
        sa.Column("vm_overhead_mib", sa.Integer(), nullable=False),
        sa.Column("drain", sa.Text()),
        sa.Column("joined_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_nodes"),
    )
    of_a_node = sa.ForeignKey("nodes.id", name="fk_node_templates_node_id", ondelete="CASCADE")
    op.create_table(
        "node_templates",
        sa.Column("template", sa.Text(), nullable=False),
        sa.Column("node_id", sa.Text(), of_a_node, nullable=False),
        sa.PrimaryKeyConstraint("template", "node_id", name="pk_node_templates"),
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_leases"),
    )


def _add(table: str, *columns: sa.Column[Any]) -> None:
    for column in columns:
        op.add_column(table, column)
