"""A sandbox records its kernel and its pulled image, and a build its warning."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("kernel", sa.Text()))
    op.add_column("sandboxes", sa.Column("image", sa.JSON()))
    for table in ("builds", "template_releases"):
        op.add_column(table, sa.Column("warning", sa.Text()))
