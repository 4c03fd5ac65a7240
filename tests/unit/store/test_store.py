"""The store, on both databases. What PostgreSQL alone does is tested in tests/system/cluster."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from spacebox import HostError
from spacebox.model import records
from spacebox.model.errors import InvalidRequestError
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.operations import IdempotencyKey, RollbackArguments
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.lifetime import Clocks, Lifetime
from spacebox.model.sandbox.spec import SandboxConfig, Shape
from spacebox.store import tables
from spacebox.store.connect import open_database
from spacebox.store.database import after_commit, now
from spacebox.store.queries import (
    accounts,
    builds,
    credentials,
    exposures,
    idempotency,
    kv,
    operations,
    pools,
    sandboxes,
    sessions,
    snapshots,
    templates,
)
from spacebox.store.schema import migrate

SHAPE = Shape(1, 512, 1024)
# With every digit that a double holds.
WHEN = 1798207247.1234567
LATER = 2 * WHEN


@pytest.fixture
def database(location):
    """With the organization `o`, and its sandbox `s`."""

    def fill(tx):
        tx.execute(tables.organizations.insert(), {"id": "o", "name": "o", "created_at": WHEN})
        sandboxes.insert(tx, sandbox("s"))

    with open_database(location) as opened:
        asyncio.run(opened.write(fill))
        yield opened


@pytest.fixture
def do(database):
    return lambda work, *args, **kwargs: asyncio.run(database.write(work, *args, **kwargs))


def sandbox(sandbox_id, **changes):
    made = records.Sandbox(
        id=sandbox_id,
        organization_id="o",
        config=SandboxConfig(template="seed", shape=SHAPE, sealed_env="sealed"),
        created_at=WHEN,
        updated_at=WHEN,
        lifetime=Lifetime(),
        clocks=Clocks.all_at(WHEN),
    )
    return replace(made, **changes)


def test_the_migrations_arrive_at_the_schema(database):
    def same_but_for_collation(context, found, wanted, found_type, wanted_type):
        return False if type(wanted_type) is sa.Text and isinstance(found_type, sa.Text) else None

    def differences(tx):
        context = MigrationContext.configure(tx, opts={"compare_type": same_but_for_collation})
        return compare_metadata(context, tables.metadata)

    assert asyncio.run(database.read(differences)) == []


def test_a_failed_transaction_changes_nothing_and_calls_nothing(do):
    called = []

    def half(tx):
        accounts.add_key(tx, "org", "name", "hash")
        after_commit(tx, lambda: called.append(True))
        raise RuntimeError

    with pytest.raises(RuntimeError):
        do(half)
    assert (do(accounts.keys), called) == ([], [])


def test_a_commit_is_followed_up_on_the_loop_though_its_caller_has_gone(database):
    began, go_on = threading.Event(), threading.Event()

    async def main():
        called = asyncio.Queue()

        def change(tx):
            after_commit(tx, lambda: called.put_nowait(threading.current_thread()))
            kv.put(tx, "o", "key", {})
            began.set()
            go_on.wait()

        caller = asyncio.create_task(database.write(change))
        await asyncio.to_thread(began.wait)
        caller.cancel()
        await asyncio.wait([caller])
        go_on.set()
        assert await called.get() is threading.current_thread()
        assert await database.write(kv.get, "o", "key") == {}
        assert called.empty()

    asyncio.run(main())


def test_writes_keep_their_order(database):
    async def main():
        for number in range(50):
            database.write_soon(kv.put, "o", "key", {"number": number})
        return await database.write_unsynced(kv.get, "o", "key")

    assert asyncio.run(main()) == {"number": 49}


def test_the_clock_stands_still_in_a_transaction(do):
    before = time.time()
    first, _, second = do(lambda tx: (now(tx), accounts.keys(tx), now(tx)))
    assert before <= first == second < do(now) <= time.time()


@pytest.mark.parametrize(
    ("revision", "message"),
    [("9999", "newer spacebox"), ("0007", r"before the first release \(schema 0007\).*cbfa941")],
)
def test_a_database_that_cannot_be_migrated_is_refused(location, do, revision, message):
    statement = f"UPDATE alembic_version SET version_num = '{revision}'"
    do(lambda tx: tx.exec_driver_sql(statement).close())
    with pytest.raises(HostError, match=message), open_database(location):
        pass


def test_ids_sort_bytewise(do):
    ids = ["s", "a", "B", "a_b", "a-c", "ab", "A0", "é", "z"]
    for each in ids[1:]:
        do(sandboxes.insert, sandbox(each))
    found = do(sandboxes.page, "o", "A0", 99, ascending=True)
    assert [each.id for each in found] == sorted(ids)[1:]


def test_text_that_cannot_be_kept_is_a_bad_request(database, do):
    for text in ["\ud800", *["a\0b"] * database.shared]:
        with pytest.raises(InvalidRequestError):
            do(sandboxes.insert, sandbox("t", name=text))
        with pytest.raises(InvalidRequestError):
            asyncio.run(database.read(sandboxes.get, text))
    do(kv.put, "o", "key", odd := {"nul": "\0", "half": "\ud800"})
    assert asyncio.run(database.read(kv.get, "o", "key")) == odd


def test_a_sum_is_an_int(do):
    for name in "ab":
        made = records.Snapshot(name, "o", "s", "manual", None, "seed", None, SHAPE, WHEN)
        do(snapshots.insert, replace(made, size_bytes=2**40))
    total = do(lambda tx: tx.scalar(sa.select(sa.func.sum(tables.snapshots.c.size_bytes))))
    assert (total, type(total)) == (2**41, int)


def test_sandboxes_and_their_operations(do):
    assert do(sandboxes.get, "s") == sandbox("s")
    do(sandboxes.set_clocks, "s", Clocks(LATER, *[1.0] * 5))
    assert do(sandboxes.get, "s").clocks == Clocks(LATER, *[WHEN] * 5)
    do(sandboxes.set_state, "s", State.RUNNING)
    assert do(sandboxes.state_of, "s") is State.RUNNING
    assert (do(sandboxes.in_use), do(sandboxes.newest_ids, 9)) == ((1, 512), ["s"])
    queued = do(
        operations.enqueue, "o", "s", Action.ROLLBACK, RollbackArguments(snapshot_id="x", wake=True)
    )
    assert do(operations.unfinished, "s") == [queued]
    done = do(operations.succeed, queued, State.RUNNING, changed=True)
    assert do(operations.get, queued.id) == done
    assert [each.sequence for each in do(operations.events, queued.id, 0)] == [1, 2]
    do(sandboxes.set_policy, "s", DENY_ALL)
    assert do(sandboxes.get_policy, "s") == DENY_ALL
    do(exposures.put, port := records.Exposure("s", 80, "http", True, True, "n", WHEN, WHEN))
    assert do(exposures.of, "s") == [port]
    do(sandboxes.set_state, "s", State.DELETED)
    assert (do(sandboxes.get, "s"), do(exposures.get, "s", 80)) == (None, None)


def test_sessions(do):
    old, new = (
        records.Session(new_id(kind), "s", Command(["true"]), False, WHEN, WHEN)
        for kind in ("term", "proc")
    )
    do(sessions.insert, old)
    do(sessions.insert, new)
    do(sessions.add_token, old, "hash", LATER, "key")
    assert do(sessions.by_token, "hash") == (old, "key", LATER)
    assert do(sessions.page, "s", ["proc", "term"], None, 9) == [new, old]
    assert do(sessions.page, "s", ["proc", "term"], new.id[-36:], 9) == [old]
    do(sessions.record_attach, new)
    do(sessions.revoke, old)
    assert [each.id for each in do(sessions.latest_started, "s", 9)] == [new.id]
    assert (do(sessions.revoked_terminals, "s"), do(sessions.by_token, "hash")) == ([old.id], None)
    do(sessions.prune, LATER, ["s"])
    assert len(do(sessions.get_many, "s", [old.id, new.id])) == 2
    do(sessions.prune, LATER, [])
    assert not do(sessions.exists, old.id)


def test_snapshots(do):
    made = records.Snapshot("a", "o", "s", "periodic", None, "seed", None, SHAPE, WHEN, "ready")
    do(snapshots.insert, made)
    assert (do(snapshots.page, "o", None, 9), do(snapshots.context, "a")) == ([made], None)
    do(snapshots.change, "a", context=records.SnapshotContext({}, []))
    assert do(snapshots.context, "a") == records.SnapshotContext({}, [])
    do(snapshots.expire_periodic, "s", 0)
    assert do(snapshots.deletable) == ["a"]


def test_credentials_and_secrets(do):
    made = records.Credential("c", "o", "r", None, True, WHEN, WHEN)
    do(credentials.insert, made, "print", b"\0\xff")
    do(credentials.add_name, "o", "c", "name", {})
    do(credentials.set_uses, "s", ["c"])
    assert do(credentials.by_request, "o", "r") == (made, "print")
    assert (do(credentials.page, "o", "d", 9), do(credentials.count, "o")) == ([made], 1)
    assert do(credentials.used_by, "s") == do(credentials.sealed, "o", ["c"]) == {"c": b"\0\xff"}
    do(credentials.reseal, "c", b"new")
    assert [each.version for each in do(credentials.page_named, "o", "", 9)] == [2]
    do(credentials.prune, LATER)
    assert do(credentials.users_of, "c") == ["s"]
    do(credentials.set_uses, "s", [])
    assert (do(credentials.get, "o", "c"), do(credentials.find_named, "o", "name")) == (None, None)


def test_templates_and_builds(do):
    made = records.Template(
        id="t", organization_id="o", name="name", created_at=WHEN, updated_at=WHEN
    )
    do(templates.insert, made)
    do(templates.update, made := replace(made, description="new"))
    do(templates.put_release, release := records.TemplateRelease("t", "d", SHAPE, None, 1, ["v"]))
    assert (do(templates.find, name="name"), do(templates.releases, "t")) == ([made], [release])
    assert do(templates.needed_digests) == {"d"}
    do(builds.insert, build := records.Build("b", "t", "queued", WHEN), b"request", ["base"])
    assert (do(builds.unfinished, "o"), do(builds.needed_digests)) == ([build], {"base"})
    assert do(builds.claim, "b") == b"request"
    do(builds.append_log, "b", "text")
    assert [piece[:2] for piece in do(builds.log, "b", 0, 9)] == [(1, "text")]
    assert do(builds.log, "b", 2**40, 9) == []
    assert [do(builds.finish, "b", "failed", error="why") for _ in range(2)] == [True, False]
    do(templates.delete, "t")
    assert do(builds.get, "b") is None


def test_what_is_remembered_for_a_while(do):
    do(idempotency.record, IdempotencyKey("key", "print"), "s")
    assert do(idempotency.lookup, IdempotencyKey("key", "print")) == "s"
    do(idempotency.prune, LATER)
    do(kv.prune, LATER)
    assert do(idempotency.lookup, IdempotencyKey("key", "print")) is None
    assert (do(pools.list_all), do(pools.delete, "p")) == ([], False)


def test_one_machine_needs_none_of_a_clusters_libraries(tmp_path):
    program = """if True:
        import asyncio, pathlib, sys
        from spacebox.store.connect import open_database
        from spacebox.store.database import Database
        with open_database(pathlib.Path("db")) as database:
            asyncio.run(database.notify(["word"]))
        assert not database.shared and not {"psycopg", "obstore"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "db").write_bytes(b"not a database" * 100)
    with pytest.raises(HostError, match="can't be opened"), open_database(tmp_path / "db"):
        pass


def test_an_older_database_is_backed_up_and_then_brought_up_to_date(tmp_path):
    with sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool).begin() as tx:
        migrate(tx, "0008")
        tx.exec_driver_sql("INSERT INTO organizations VALUES ('o', 'org', 1, NULL)")
        tx.exec_driver_sql("INSERT INTO api_keys VALUES ('k', 'o', 'older', 'hash', 1, NULL, 1)")
        row = dict.fromkeys(("vcpu", "memory_mib", "disk_mib", "created_at", "updated_at"), 1)
        row |= dict.fromkeys(("requested", "env", "labels"), "{}") | {
            "hardware_only": 0,
            "ephemeral": 0,
        }
        row |= {
            "id": "s",
            "organization_id": "o",
            "state": "stopped",
            "template": "seed",
        }
        tx.execute(sa.table("sandboxes", *map(sa.column, row)).insert(), row)
    with open_database(tmp_path / "db") as database:
        assert asyncio.run(database.read(sandboxes.get, "s")).lifetime == Lifetime()
    with closing(sqlite3.connect(tmp_path / "db.0008.backup")) as backup:
        assert backup.execute(
            "SELECT version_num, name FROM alembic_version, api_keys"
        ).fetchall() == [("0008", "older")]
