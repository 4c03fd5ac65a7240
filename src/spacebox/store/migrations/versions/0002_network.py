"""Network policies and credentials."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _child_of(table: str, column: str, parent: str) -> sa.Column[str]:
    key = sa.ForeignKey(parent, name=f"fk_{table}_{column}", ondelete="CASCADE")
    return sa.Column(column, sa.Text(), key, nullable=False)


def upgrade() -> None:
    op.create_table(
        "network_policies",
        _child_of("network_policies", "sandbox_id", "sandboxes.id"),
        sa.Column("policy", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("sandbox_id", name="pk_network_policies"),
    )
    op.create_table(
        "credentials",
        sa.Column("id", sa.Text(), nullable=False),
        _child_of("credentials", "organization_id", "organizations.id"),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("hosts", sa.JSON(), nullable=True),
        sa.Column("ephemeral", sa.Boolean(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_credentials"),
        sa.UniqueConstraint("organization_id", "request_id", name="uq_credentials_organization_id"),
    )
    op.create_table(
        "credential_uses",
        _child_of("credential_uses", "sandbox_id", "sandboxes.id"),
        _child_of("credential_uses", "credential_id", "credentials.id"),
        sa.PrimaryKeyConstraint("sandbox_id", "credential_id", name="pk_credential_uses"),
    )
    op.create_index("ix_credential_uses_credential_id", "credential_uses", ["credential_id"])
