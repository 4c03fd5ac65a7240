"""Which releases and datasets are recorded as deleted, and for how long."""

import asyncio
import json
from dataclasses import fields

import sqlalchemy as sa

from spacebox.model.sandbox.lifetime import Clocks
from spacebox.store import inventory, tables
from spacebox.store.connect import open_database
from spacebox.store.queries import deletions, usage
from spacebox.store.schema import migrate


def test_an_upgrade_records_the_deletions_that_the_first_release_s_trail_proves(tmp_path):
    def insert(table, **row):
        row = {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()}
        tx.execute(sa.table(table, *map(sa.column, row)).insert(), row)

    def event(time, action, **details):
        who = {"organization_id": "o", "actor": "key", "target": "name"}
        insert("audit_events", id=f"aud_{time}", time=time, action=action, details=details, **who)

    with sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool).begin() as tx:
        migrate(tx, "0008")
        insert("organizations", id="o", name="o", created_at=1)
        insert("templates", id="t", organization_id="o", name="name", created_at=1, updated_at=1)
        insert("template_releases", template_id="t", digest="sha256:kept", shape={}, built_at=1)
        event(1, "template.build_end", digest="sha256:kept")
        event(2, "template.build_end", digest="sha256:deleted")
        event(3, "dataset.put", bytes=500)
        event(5, "dataset.put", bytes=7)
        insert(
            "datasets",
            key="dataset:new",
            organization_id="o",
            name="name",
            size_bytes=7,
            created_at=5,
        )
        numbers = ["vcpu", "memory_mib", "disk_mib", "created_at", "updated_at"]
        insert(
            "sandboxes",
            id="s",
            organization_id="o",
            state="stopped",
            template="seed",
            **dict.fromkeys([*numbers, *(each.name for each in fields(Clocks))], 4),
            **dict.fromkeys(("hardware_only", "ephemeral"), False),
            **{name: {} for name in ("requested", "env", "labels", "lifetime")},
            datasets=[{"path": "/data", "dataset": "name", "key": "dataset:old"}],
        )

    def check(tx):
        assert not inventory.is_new(tx)
        assert deletions.pending(tx) == {"sha256:deleted", "dataset:old"}
        assert deletions.prune(tx) == 0
        deletions.finish(tx, deletions.pending(tx))
        assert deletions.prune(tx) == 1
        assert usage.storage_bytes(tx, "o")["deleted_but_in_use"] == 500
        tx.execute(tables.sandboxes.delete())
        assert deletions.prune(tx) == 1

    with open_database(tmp_path / "db") as database:
        asyncio.run(database.write(check))
