"""The tables of the first release."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = None


def _required(name: str, kind: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _table(name: str, *items: Any, key: list[str], parents: dict[str, str] | None = None) -> None:
    """`parents` maps a column to the table whose `id` it holds."""
    foreign_keys = [
        sa.ForeignKeyConstraint(
            [column], [f"{parent}.id"], name=f"fk_{name}_{column}", ondelete="CASCADE"
        )
        for column, parent in (parents or {}).items()
    ]
    op.create_table(name, *items, sa.PrimaryKeyConstraint(*key, name=f"pk_{name}"), *foreign_keys)


def _index(table: str, *columns: str, **options: Any) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns), **options)


def upgrade() -> None:
    _table(
        "idempotency_keys",
        _required("key", sa.Text),
        _required("fingerprint", sa.Text),
        _required("result_id", sa.Text),
        _required("created_at", sa.Double),
        key=["key"],
    )
    _index("idempotency_keys", "created_at")
    _table(
        "organizations",
        _required("id", sa.Text),
        _required("name", sa.Text),
        _required("created_at", sa.Double),
        sa.Column("limits", sa.JSON),
        sa.UniqueConstraint("name", name="uq_organizations_name"),
        key=["id"],
    )
    _table(
        "api_keys",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        _required("name", sa.Text),
        _required("hash", sa.Text),
        _required("created_at", sa.Double),
        sa.Column("revoked_at", sa.Double),
        _required("admin", sa.Boolean, default=sa.true()),
        sa.UniqueConstraint("hash", name="uq_api_keys_hash"),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _table(
        "operations",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        _required("sandbox_id", sa.Text),
        _required("position", sa.Integer),
        _required("action", sa.Text),
        _required("state", sa.Text),
        sa.Column("result", sa.JSON),
        sa.Column("error", sa.JSON),
        _required("created_at", sa.Double),
        sa.Column("started_at", sa.Double),
        sa.Column("completed_at", sa.Double),
        _required("arguments", sa.JSON, default="{}"),
        sa.Column("runner", sa.Text),
        _required("attempt", sa.Integer, default="0"),
        sa.UniqueConstraint("sandbox_id", "position", name="uq_operations_sandbox_id"),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _index("operations", "completed_at")
    _table(
        "sandboxes",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        sa.Column("name", sa.Text),
        _required("state", sa.Text),
        sa.Column("failure", sa.Text),
        _required("template", sa.Text),
        _required("requested", sa.JSON),
        _required("vcpu", sa.Integer),
        _required("memory_mib", sa.Integer),
        _required("disk_mib", sa.Integer),
        _required("env", sa.JSON),
        _required("labels", sa.JSON),
        _required("hardware_only", sa.Boolean),
        _required("ephemeral", sa.Boolean),
        sa.Column("runtime", sa.Text),
        sa.Column("accelerator", sa.Text),
        sa.Column("boot_mode", sa.Text),
        sa.Column("template_digest", sa.Text),
        _required("created_at", sa.Double),
        _required("updated_at", sa.Double),
        _required("lifetime", sa.JSON, default="{}"),
        sa.Column("snapshot_id", sa.Text),
        _required("accessed", sa.Double, default="0"),
        _required("commanded", sa.Double, default="0"),
        _required("guest_active", sa.Double, default="0"),
        _required("woke", sa.Double, default="0"),
        _required("slept", sa.Double, default="0"),
        _required("snapshotted", sa.Double, default="0"),
        sa.Column("release", sa.Text),
        sa.Column("ingress", sa.JSON),
        sa.Column("node_id", sa.Text),
        _required("generation", sa.Integer, default="0"),
        sa.Column("durable_id", sa.Text),
        _required("at_rest", sa.Boolean, default=sa.false()),
        _required("displaced", sa.Boolean, default=sa.false()),
        sa.Column("recovered_from", sa.Double),
        sa.Column("datasets", sa.JSON),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _index("sandboxes", "organization_id", "id")
    _index("sandboxes", "state")
    _index("sandboxes", "node_id")
    _index("sandboxes", "durable_id")
    _index("sandboxes", "displaced")
    _index("sandboxes", "ephemeral")
    _index("sandboxes", "organization_id", "name")
    _table(
        "operation_events",
        _required("operation_id", sa.Text),
        _required("sequence", sa.Integer),
        _required("type", sa.Text),
        _required("created_at", sa.Double),
        key=["operation_id", "sequence"],
        parents={"operation_id": "operations"},
    )
    _table(
        "sessions",
        _required("id", sa.Text),
        _required("sandbox_id", sa.Text),
        _required("target", sa.JSON),
        _required("started", sa.Boolean),
        _required("created_at", sa.Double),
        _required("updated_at", sa.Double),
        _required("revoked", sa.Boolean, default=sa.false()),
        _required("reconnects", sa.Integer, default="0"),
        key=["id", "sandbox_id"],
        parents={"sandbox_id": "sandboxes"},
    )
    _index("sessions", "sandbox_id")
    _index("sessions", "updated_at")
    _table(
        "session_tokens",
        _required("hash", sa.Text),
        _required("session_id", sa.Text),
        _required("sandbox_id", sa.Text),
        _required("expires_at", sa.Double),
        sa.ForeignKeyConstraint(
            ["session_id", "sandbox_id"],
            ["sessions.id", "sessions.sandbox_id"],
            name="fk_session_tokens_session_id",
            ondelete="CASCADE",
        ),
        key=["hash"],
    )
    _index("session_tokens", "session_id")
    _table(
        "network_policies",
        _required("sandbox_id", sa.Text),
        _required("policy", sa.JSON),
        key=["sandbox_id"],
        parents={"sandbox_id": "sandboxes"},
    )
    _table(
        "credentials",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        _required("request_id", sa.Text),
        _required("fingerprint", sa.Text),
        sa.Column("hosts", sa.JSON),
        _required("ephemeral", sa.Boolean),
        sa.Column("sealed", sa.LargeBinary),
        _required("created_at", sa.Double),
        _required("updated_at", sa.Double),
        sa.UniqueConstraint("organization_id", "request_id", name="uq_credentials_organization_id"),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _table(
        "credential_uses",
        _required("sandbox_id", sa.Text),
        _required("credential_id", sa.Text),
        key=["sandbox_id", "credential_id"],
        parents={"sandbox_id": "sandboxes", "credential_id": "credentials"},
    )
    _index("credential_uses", "credential_id")
    _table(
        "snapshots",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        _required("sandbox_id", sa.Text),
        _required("kind", sa.Text),
        sa.Column("label", sa.Text),
        _required("template", sa.Text),
        sa.Column("template_digest", sa.Text),
        _required("shape", sa.JSON),
        _required("created_at", sa.Double),
        _required("state", sa.Text),
        _required("has_memory", sa.Boolean),
        sa.Column("size_bytes", sa.BigInteger),
        sa.Column("failure", sa.Text),
        sa.Column("heritage", sa.JSON),
        sa.Column("compatibility", sa.Text),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _index("snapshots", "organization_id", "id")
    _index("snapshots", "sandbox_id")
    _index("snapshots", "state")
    _table(
        "warm_pools",
        _required("id", sa.Text),
        _required("pool", sa.JSON),
        key=["id"],
    )
    _table(
        "exposures",
        _required("sandbox_id", sa.Text),
        _required("port", sa.Integer),
        _required("protocol", sa.Text),
        _required("nonce", sa.Text),
        _required("public", sa.Boolean),
        _required("open", sa.Boolean),
        _required("created_at", sa.Double),
        _required("updated_at", sa.Double),
        key=["sandbox_id", "port"],
        parents={"sandbox_id": "sandboxes"},
    )
    _table(
        "templates",
        _required("organization_id", sa.Text),
        _required("id", sa.Text),
        _required("name", sa.Text),
        _required("created_at", sa.Double),
        _required("updated_at", sa.Double),
        sa.Column("description", sa.Text),
        sa.Column("network_policy", sa.JSON),
        sa.Column("idle", sa.JSON),
        sa.UniqueConstraint("organization_id", "name", name="uq_templates_organization_id"),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _table(
        "template_releases",
        _required("template_id", sa.Text),
        _required("digest", sa.Text),
        _required("shape", sa.JSON),
        _required("built_at", sa.Double),
        sa.Column("start_command", sa.JSON),
        key=["template_id", "digest"],
        parents={"template_id": "templates"},
    )
    _table(
        "template_tags",
        _required("template_id", sa.Text),
        _required("tag", sa.Text),
        _required("digest", sa.Text),
        key=["template_id", "tag"],
        parents={"template_id": "templates"},
    )
    _table(
        "builds",
        _required("template_id", sa.Text),
        _required("id", sa.Text),
        _required("state", sa.Text),
        _required("bases", sa.JSON),
        _required("created_at", sa.Double),
        sa.Column("request", sa.LargeBinary),
        sa.Column("digest", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("completed_at", sa.Double),
        key=["id"],
        parents={"template_id": "templates"},
    )
    _index("builds", "template_id")
    _index("builds", "completed_at")
    _table(
        "build_logs",
        _required("build_id", sa.Text),
        _required("sequence", sa.Integer),
        _required("text", sa.Text),
        _required("created_at", sa.Double),
        key=["build_id", "sequence"],
        parents={"build_id": "builds"},
    )
    _table(
        "secret_names",
        _required("credential_id", sa.Text),
        _required("organization_id", sa.Text),
        _required("name", sa.Text),
        _required("version", sa.Integer),
        _required("labels", sa.JSON),
        sa.UniqueConstraint("organization_id", "name", name="uq_secret_names_organization_id"),
        key=["credential_id"],
        parents={"credential_id": "credentials", "organization_id": "organizations"},
    )
    _table(
        "notes",
        _required("organization_id", sa.Text),
        _required("key", sa.Text),
        _required("value", sa.JSON),
        _required("created_at", sa.Double),
        key=["organization_id", "key"],
        parents={"organization_id": "organizations"},
    )
    _table(
        "nodes",
        _required("id", sa.Text),
        _required("name", sa.Text),
        _required("state", sa.Text),
        _required("accelerator", sa.Text),
        _required("compatibility", sa.Text),
        _required("info", sa.JSON),
        _required("networked", sa.Boolean),
        _required("crowded", sa.Boolean),
        _required("vcpu", sa.Integer),
        _required("memory_mib", sa.Integer),
        _required("used_vcpu", sa.Integer),
        _required("used_memory_mib", sa.Integer),
        _required("used_sandboxes", sa.Integer),
        _required("vm_overhead_mib", sa.Integer),
        sa.Column("drain", sa.Text),
        _required("joined_at", sa.Double),
        key=["id"],
    )
    _table(
        "node_templates",
        _required("template", sa.Text),
        _required("node_id", sa.Text),
        key=["template", "node_id"],
        parents={"node_id": "nodes"},
    )
    _table(
        "leases",
        _required("name", sa.Text),
        _required("holder", sa.Text),
        _required("expires_at", sa.Double),
        key=["name"],
    )
    _table(
        "audit_events",
        _required("id", sa.Text),
        _required("organization_id", sa.Text),
        _required("time", sa.Double),
        _required("action", sa.Text),
        _required("actor", sa.Text),
        sa.Column("key_id", sa.Text),
        sa.Column("request_id", sa.Text),
        sa.Column("sandbox_id", sa.Text),
        sa.Column("target", sa.Text),
        _required("details", sa.JSON),
        sa.Column("tally", sa.Text),
        key=["id"],
        parents={"organization_id": "organizations"},
    )
    _index("audit_events", "organization_id", "id")
    _index("audit_events", "sandbox_id", "organization_id", "id")
    tallied = sa.text("tally IS NOT NULL")
    _index("audit_events", "tally", sqlite_where=tallied, postgresql_where=tallied)
    _table(
        "token_holders",
        _required("sandbox_id", sa.Text),
        _required("key_id", sa.Text),
        key=["sandbox_id", "key_id"],
        parents={"sandbox_id": "sandboxes"},
    )
    _table(
        "datasets",
        _required("key", sa.Text),
        _required("organization_id", sa.Text),
        _required("name", sa.Text),
        sa.Column("size_bytes", sa.BigInteger),
        _required("created_at", sa.Double),
        key=["key"],
        parents={"organization_id": "organizations"},
    )
    _index("datasets", "organization_id", "name")
