import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from spacebox import HostError
from spacebox.model.lifetime import Lifetime
from spacebox.store import accounts, sandboxes, sessions, snapshots
from spacebox.store.database import Database, _migrate
from spacebox.store.tables import metadata


def test_the_migrations_arrive_at_the_schema(tmp_path):
    def differences(tx):
        return compare_metadata(MigrationContext.configure(tx), metadata)

    with Database.open(tmp_path / "db") as database:
        assert asyncio.run(database.read(differences)) == []


def test_a_failed_transaction_changes_nothing(tmp_path):
    def half(tx):
        accounts.add_key(tx, "org", "name", "hash")
        raise RuntimeError

    with Database.open(tmp_path / "db") as database:
        with pytest.raises(RuntimeError):
            asyncio.run(database.write(half))
        assert asyncio.run(database.read(accounts.keys)) == []


def test_a_newer_database_is_refused(tmp_path):
    with Database.open(tmp_path / "db"):
        pass
    with closing(sqlite3.connect(tmp_path / "db")) as raw, raw:
        raw.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(HostError, match="newer spacebox"), Database.open(tmp_path / "db"):
        pass


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "db").write_bytes(b"not a database" * 100)
    with pytest.raises(HostError, match="can't be opened"), Database.open(tmp_path / "db"):
        pass


def test_an_older_database_is_backed_up_and_then_brought_up_to_date(tmp_path):
    with sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool).begin() as tx:
        _migrate(tx, "0001")
        accounts.add_key(tx, "org", "older", "hash")
        row = dict.fromkeys(("vcpu", "memory_mib", "disk_mib", "created_at", "updated_at"), 1)
        row |= dict.fromkeys(("requested", "env", "labels"), "{}") | {
            "hardware_only": 0,
            "ephemeral": 0,
        }
        row |= {
            "id": "s",
            "organization_id": accounts.owner_of(tx, "hash"),
            "state": "stopped",
            "template": "seed",
        }
        tx.execute(sa.table("sandboxes", *map(sa.column, row)).insert(), row)
    with Database.open(tmp_path / "db") as database:
        assert asyncio.run(database.read(sandboxes.get, "s")).lifetime == Lifetime()
    with closing(sqlite3.connect(tmp_path / "db.0001.backup")) as backup:
        assert backup.execute(
            "SELECT version_num, name FROM alembic_version, api_keys"
        ).fetchall() == [("0001", "older")]


def test_older_sessions_and_their_copies_in_snapshots_are_still_commands(tmp_path):
    def insert(table, row):
        tx.execute(sa.table(table, *map(sa.column, row)).insert(), row)

    times, command = {"created_at": 1, "updated_at": 1}, {"argv": ["sleep", "9"]}
    session = {"id": "proc_1", "sandbox_id": "s", "started": True, **times}
    heritage = {"network_policy": {}, "sessions": [session | {"command": command}]}
    with sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool).begin() as tx:
        _migrate(tx, "0003")
        insert("sessions", session | {"command": json.dumps(command)})
        texts = ("id", "organization_id", "sandbox_id", "kind", "template", "shape", "state")
        row = dict.fromkeys(texts, "s") | {"created_at": 1, "has_memory": True}
        insert("snapshots", row | {"heritage": json.dumps(heritage)})
    with Database.open(tmp_path / "db") as database:
        stored = asyncio.run(database.read(sessions.get, "s", "proc_1"))
        assert asyncio.run(database.read(snapshots.heritage, "s")).sessions == [stored]
    assert (stored.command.argv, stored.revoked) == (["sleep", "9"], False)
