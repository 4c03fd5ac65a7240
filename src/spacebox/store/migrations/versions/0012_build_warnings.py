"""A build and its release record why their start command is not running."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    for table in ("builds", "template_releases"):
        op.add_column(table, sa.Column("warning", sa.Text()))
