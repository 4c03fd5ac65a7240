"""Safe defaults: nothing is deleted unasked, access can be revoked, and `env` is sealed."""

import time
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

from spacebox.model.errors import HostError

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    _refuse_running_cluster()
    _sealed_env()
    _first_start()
    _storage_use()
    _recorded_deletions()
    _lifetimes()
    _halts()
    _revocable_access()


def _refuse_running_cluster() -> None:
    """Newer replicas can't drain the first release's nodes, so replacing their pods ends VMs."""
    leading = sa.text("SELECT 1 FROM leases WHERE name = 'leader' AND expires_at > :now")
    if op.get_bind().scalar(leading, {"now": time.time()}):
        raise HostError(
            "a replica of the first release is using this database, and can't run beside this "
            "version, so nothing was changed. Stop every replica first; on Kubernetes, drain "
            "every node before that. CHANGELOG.md has the steps"
        )


def _revocable_access() -> None:
    """The defaults describe the rows that are there already."""
    for table, name, default in (
        ("sandboxes", "has_long_id", sa.false()),
        ("token_holders", "shared", sa.true()),
    ):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=default))
    op.add_column("session_tokens", sa.Column("key_id", sa.Text()))


def _sealed_env() -> None:
    """`store/env_sealing.py` does the rest, when a server starts."""
    op.add_column("sessions", sa.Column("sealed_env", sa.Text(), nullable=False, server_default=""))
    steps = op.create_table(
        "upgrade_steps",
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_upgrade_steps"),
    )
    op.bulk_insert(steps, [{"name": "seal_env"}, {"name": "erase_plain_env"}])


def _lifetimes() -> None:
    """A row can't tell the old default expiry from a choice of 30 days, so both become never."""
    connection = op.get_bind()
    sandboxes = sa.table("sandboxes", sa.column("id"), sa.column("lifetime", sa.JSON))
    for sandbox_id, life in connection.execute(sa.select(sandboxes)).all():
        new = life | ({"idle": _with_wake_choice(life["idle"])} if "idle" in life else {})
        if life.get("suspended_expiry") == 30 * 24 * 3600:
            new["suspended_expiry"] = None
        if new != life:
            connection.execute(sandboxes.update().filter_by(id=sandbox_id).values(lifetime=new))
    templates = sa.table("templates", sa.column("id"), sa.column("idle", sa.JSON))
    for template_id, idle in connection.execute(sa.select(templates)).all():
        if idle and (new := _with_wake_choice(idle)) != idle:
            connection.execute(templates.update().filter_by(id=template_id).values(idle=new))


def _with_wake_choice(idle: dict[str, Any]) -> dict[str, Any]:
    """Mark `wake.on` as chosen if the stages came from `auto_lifecycle`, which can set it."""
    stages = [(each["condition"], each["action"]) for each in idle.get("stages", ())]
    if stages in ([], [("access_idle", "suspend")], [("access_idle", "delete")]):
        return idle
    return idle | {"wake_chosen": True}


def _halts() -> None:
    """Record who halted each sandbox.

    The default is "shutdown", which no lifetime deletes, so the upgrade deletes nothing. Running
    sandboxes get it too, until the server has seen that they are still running.
    """
    op.add_column("sandboxes", sa.Column("halted_by", sa.Text(), nullable=True))
    sandboxes = sa.table(
        "sandboxes", *map(sa.column, ("id", "organization_id", "state", "halted_by"))
    )
    names = "id", "organization_id", "sandbox_id", "action", "actor"
    event = sa.table("audit_events", *map(sa.column, names)).c
    halting = [f"sandbox.{each}" for each in ("pause", "suspend", "stop", "kill")]
    waking = [f"sandbox.{each}" for each in ("wake", "resume", "restore", "start", "rollback")]
    connection = op.get_bind()
    connection.execute(sandboxes.update().values(halted_by="shutdown"))
    asleep = sandboxes.c.state.in_(("paused", "suspended", "stopped"))
    found = sa.select(sandboxes.c.id, sandboxes.c.organization_id).where(asleep)
    for sandbox_id, owner in connection.execute(found).all():
        by_user = sa.and_(event.action.in_(halting), event.actor != "server")
        query = sa.select(event.action).where(
            event.organization_id == owner,
            event.sandbox_id == sandbox_id,
            sa.or_(by_user, event.action.in_(waking)),
        )
        if connection.scalar(query.order_by(event.id.desc()).limit(1)) in halting:
            connection.execute(sandboxes.update().filter_by(id=sandbox_id).values(halted_by="user"))


def _first_start() -> None:
    """Mark a database with no organization as new, for `store/inventory.py`."""
    op.execute(
        "INSERT INTO upgrade_steps (name) SELECT 'first_start'"
        " WHERE NOT EXISTS (SELECT 1 FROM organizations)"
    )


def _storage_use() -> None:
    op.add_column("template_releases", sa.Column("size_bytes", sa.BigInteger()))
    op.add_column("snapshots", sa.Column("datasets", sa.JSON()))
    op.add_column(
        "builds", sa.Column("log_size", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.execute(
        "UPDATE builds SET log_size ="
        " (SELECT coalesce(sum(length(text)), 0) FROM build_logs WHERE build_id = builds.id)"
    )
    _organization_table(
        "measurements", "kind", sa.Column("measured_at", sa.Double(), nullable=False)
    )


def _recorded_deletions() -> None:
    """Create the table, with the deletions that the audit trail proves.

    The trail has the digest of each built release, and the size of each mounted dataset.
    """
    deletions = _organization_table(
        "deletions", "key", sa.Column("done", sa.Boolean(), nullable=False)
    )
    tx, found = op.get_bind(), {}
    live = set(
        tx.scalars(sa.text("SELECT digest FROM template_releases UNION SELECT key FROM datasets"))
    )
    events = (
        "SELECT organization_id, target, time, details FROM audit_events WHERE action = :action"
    )
    trail = sa.text(f"{events} ORDER BY id").columns(details=sa.JSON)
    for event in tx.execute(trail, {"action": "template.build_end"}):
        if digest := event.details.get("digest"):
            found[event.organization_id, digest] = 0
    uploads = defaultdict(list)
    for event in tx.execute(trail, {"action": "dataset.put"}):
        uploads[event.organization_id, event.target].append(event)
    mounts = sa.text("SELECT organization_id, created_at, datasets FROM sandboxes")
    for owner, created_at, mounted in tx.execute(mounts.columns(datasets=sa.JSON)):
        for mount in mounted or ():
            earlier = [each for each in uploads[owner, mount["dataset"]] if each.time <= created_at]
            found[owner, mount["key"]] = earlier[-1].details["bytes"] if earlier else 0
    rows = [
        {"organization_id": owner, "key": key, "size_bytes": size, "done": False}
        for (owner, key), size in found.items()
        if key not in live
    ]
    op.bulk_insert(deletions, rows)


def _organization_table(name: str, key: str, column: sa.Column[Any]) -> sa.Table:
    return op.create_table(
        name,
        sa.Column("organization_id", sa.Text(), nullable=False),
        sa.Column(key, sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        column,
        sa.ForeignKeyConstraint(
            ["organization_id"],
            ["organizations.id"],
            name=f"fk_{name}_organization_id",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("organization_id", key, name=f"pk_{name}"),
    )
