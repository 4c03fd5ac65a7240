"""A sandbox records the kernel that it booted, and the image that was pulled for it."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("kernel", sa.Text()))
    op.add_column("sandboxes", sa.Column("image", sa.JSON()))
