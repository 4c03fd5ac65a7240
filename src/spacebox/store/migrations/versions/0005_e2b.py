"""What E2B's API needs: sandboxes whose every port is open, named secrets, and notes."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("ingress", sa.JSON(), nullable=True))
    op.create_table(
        "secret_names",
        _child_of("secret_names", "credential_id", "credentials"),
        _child_of("secret_names", "organization_id", "organizations"),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("credential_id", name="pk_secret_names"),
        sa.UniqueConstraint("organization_id", "name", name="uq_secret_names_organization_id"),
    )
    op.create_table(
        "notes",
        _child_of("notes", "organization_id", "organizations"),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("organization_id", "key", name="pk_notes"),
    )


def _child_of(table: str, column: str, parent: str) -> sa.Column[str]:
    link = sa.ForeignKey(f"{parent}.id", name=f"fk_{table}_{column}", ondelete="CASCADE")
    return sa.Column(column, sa.Text(), link, nullable=False)
