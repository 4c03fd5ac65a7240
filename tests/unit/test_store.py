import asyncio
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from spacebox import HostError
from spacebox.store import accounts
from spacebox.store.database import Database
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
