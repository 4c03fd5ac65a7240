"""Templates and their builds, exposed ports, and sessions that are not commands."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("release", sa.Text(), nullable=True))
    op.alter_column("sessions", "command", new_column_name="target")
    op.add_column(
        "sessions", sa.Column("revoked", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column(
        "sessions", sa.Column("reconnects", sa.Integer(), nullable=False, server_default="0")
    )
    _rename_in_heritages()

    _create(
        "exposures",
        ("sandbox_id", "port"),
        ("sandbox_id", "sandboxes"),
        required={
            "port": sa.Integer,
            **dict.fromkeys(("protocol", "nonce"), sa.Text),
            **dict.fromkeys(("public", "open"), sa.Boolean),
            **dict.fromkeys(("created_at", "updated_at"), sa.Double),
        },
    )
    _create(
        "templates",
        ("id",),
        ("organization_id", "organizations"),
        sa.UniqueConstraint("organization_id", "name", name="uq_templates_organization_id"),
        required={"id": sa.Text, "name": sa.Text, "created_at": sa.Double, "updated_at": sa.Double},
        optional={"description": sa.Text, "network_policy": sa.JSON, "idle": sa.JSON},
    )
    _create(
        "template_releases",
        ("template_id", "digest"),
        ("template_id", "templates"),
        required={"digest": sa.Text, "shape": sa.JSON, "built_at": sa.Double},
        optional={"start_command": sa.JSON},
    )
    _create(
        "template_tags",
        ("template_id", "tag"),
        ("template_id", "templates"),
        required={"tag": sa.Text, "digest": sa.Text},
    )
    _create(
        "builds",
        ("id",),
        ("template_id", "templates"),
        required={"id": sa.Text, "state": sa.Text, "bases": sa.JSON, "created_at": sa.Double},
        optional={
            "request": sa.LargeBinary,
            "digest": sa.Text,
            "error": sa.Text,
            "completed_at": sa.Double,
        },
    )
    op.create_index("ix_builds_template_id", "builds", ["template_id"])
    op.create_index("ix_builds_completed_at", "builds", ["completed_at"])
    _create(
        "build_logs",
        ("build_id", "sequence"),
        ("build_id", "builds"),
        required={"sequence": sa.Integer, "text": sa.Text, "created_at": sa.Double},
    )


def _create(
    table: str,
    key: tuple[str, ...],
    parent: tuple[str, str],
    *constraints: sa.Constraint,
    required: dict[str, Any],
    optional: dict[str, Any] | None = None,
) -> None:
    link = sa.ForeignKey(f"{parent[1]}.id", name=f"fk_{table}_{parent[0]}", ondelete="CASCADE")
    op.create_table(
        table,
        sa.Column(parent[0], sa.Text(), link, nullable=False),
        *(sa.Column(name, kind, nullable=False) for name, kind in required.items()),
        *(sa.Column(name, kind, nullable=True) for name, kind in (optional or {}).items()),
        sa.PrimaryKeyConstraint(*key, name=f"pk_{table}"),
        *constraints,
    )


def _rename_in_heritages() -> None:
    snapshots = sa.table("snapshots", sa.column("id"), sa.column("heritage", sa.JSON))
    for snapshot_id, heritage in op.get_bind().execute(sa.select(snapshots)).all():
        if heritage:
            for session in heritage["sessions"]:
                session["target"] = session.pop("command")
            this = snapshots.c.id == snapshot_id
            op.execute(snapshots.update().where(this).values(heritage=heritage))
