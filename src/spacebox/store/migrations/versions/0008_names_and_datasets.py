"""Finding a sandbox by its name, and datasets."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_index("ix_sandboxes_organization_id_name", "sandboxes", ["organization_id", "name"])
    op.add_column("sandboxes", sa.Column("datasets", sa.JSON()))
    owner = sa.ForeignKey(
        "organizations.id", name="fk_datasets_organization_id", ondelete="CASCADE"
    )
    op.create_table(
        "datasets",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("organization_id", sa.Text(), owner, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_datasets"),
    )
    op.create_index("ix_datasets_organization_id_name", "datasets", ["organization_id", "name"])
