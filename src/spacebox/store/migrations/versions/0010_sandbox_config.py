"""Each sandbox's configuration becomes one JSON column."""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

from spacebox.model.errors import HostError

revision = "0010"
down_revision = "0009"

_SANDBOXES = sa.table(
    "sandboxes",
    *map(sa.column, ("id", "template", "vcpu", "memory_mib", "disk_mib", "snapshot_id", "release")),
    *(sa.column(name, sa.Boolean) for name in ("hardware_only", "ephemeral")),
    *(sa.column(name, sa.JSON) for name in ("requested", "env", "ingress", "datasets", "config")),
)


def upgrade() -> None:
    _refuse_running_cluster()
    op.add_column("sandboxes", sa.Column("config", sa.JSON(), nullable=False, server_default="{}"))
    connection = op.get_bind()
    for row in connection.execute(sa.select(_SANDBOXES)).all():
        connection.execute(_SANDBOXES.update().filter_by(id=row.id).values(config=_config(row)))
    # Not in batch mode: on SQLite that drops the table, and so deletes every row that refers to it.
    for name in ("requested", "env", "hardware_only", "ingress"):
        op.drop_column("sandboxes", name)


def _refuse_running_cluster() -> None:
    """An older replica reads the columns that this drops."""
    leading = sa.text("SELECT 1 FROM leases WHERE name = 'leader' AND expires_at > :now")
    if op.get_bind().scalar(leading, {"now": time.time()}):
        raise HostError(
            "a replica of an earlier version is using this database, and can't run beside this "
            "version, so nothing was changed. Stop every replica first; on Kubernetes, drain "
            "every node before that. CHANGELOG.md has the steps"
        )


def _config(row: Any) -> dict[str, Any]:
    # Revision 0008 stored `env` as plain text. `store/env_sealing.py` seals it at the next start.
    env_key = "plain_env" if isinstance(row.env, dict) else "sealed_env"
    return {
        "template": row.template,
        "snapshot_id": row.snapshot_id,
        "resources": row.requested,
        "hardware_only": row.hardware_only,
        "ephemeral": row.ephemeral,
        "ingress": row.ingress,
        "shape": {"vcpu": row.vcpu, "memory_mib": row.memory_mib, "disk_mib": row.disk_mib},
        "release": row.release,
        "datasets": row.datasets or [],
        env_key: row.env,
    }
