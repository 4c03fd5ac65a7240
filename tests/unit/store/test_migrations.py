"""Rows that earlier releases stored open whole, on both databases."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from spacebox.model.cluster import Placement
from spacebox.model.errors import HostError
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.lifetime import Clocks, Lifetime
from spacebox.model.sandbox.spec import BootInfo, Ingress, Mount, SandboxConfig, Shape
from spacebox.store import env_sealing, tables
from spacebox.store.connect import open_database
from spacebox.store.queries import sandboxes
from spacebox.store.schema import migrate, revision_of
from spacebox.util.vault import Vault

VAULT = Vault(bytes(32))
ENV = {"TOKEN": "a-plain-secret", "ODD": "é \u2028 \"'"}
MOUNT = {"path": "/data", "dataset": "corpus", "key": "dataset:1"}
MINIMAL = {
    "id": "minimal",
    "organization_id": "o",
    "state": "creating",
    "template": "seed",
    **dict.fromkeys(("vcpu", "memory_mib", "disk_mib", "created_at", "updated_at"), 1),
    **dict.fromkeys(("hardware_only", "ephemeral"), False),
    **{name: {} for name in ("requested", "env", "labels")},
}
# Every column of revision 0008, and none with its default value.
FULL = {
    "id": "full",
    "organization_id": "o",
    "name": "web",
    "state": "failed",
    "failure": "it crashed",
    "template": "web:v2",
    "requested": {"vcpu": 2},
    "vcpu": 2,
    "memory_mib": 640,
    "disk_mib": 2048,
    "env": ENV,
    "labels": {"team": "a", "size": 3, "hot": True},
    "hardware_only": True,
    "ephemeral": True,
    "runtime": "firecracker",
    "accelerator": "kvm",
    "boot_mode": "snapshot",
    "template_digest": "sha256:booted",
    "created_at": 10.5,
    "updated_at": 11.5,
    "lifetime": {"max_lifetime": 60},
    "snapshot_id": "snap_source",
    "accessed": 1,
    "commanded": 2,
    "guest_active": 3,
    "woke": 4,
    "slept": 5,
    "snapshotted": 6,
    "release": "sha256:resolved",
    "ingress": {"public": True, "host_mask": "localhost:${PORT}"},
    "node_id": "node",
    "generation": 7,
    "durable_id": "snap_durable",
    "at_rest": True,
    "displaced": True,
    "recovered_from": 8.5,
    "datasets": [MOUNT],
}
EXPECTED = Sandbox(
    id="full",
    organization_id="o",
    config=SandboxConfig(
        template="web:v2",
        snapshot_id="snap_source",
        resources={"vcpu": 2},
        hardware_only=True,
        ephemeral=True,
        ingress=Ingress(public=True, host_mask="localhost:${PORT}"),
        shape=Shape(2, 640, 2048),
        release="sha256:resolved",
        datasets=(Mount(**MOUNT),),
    ),
    name="web",
    metadata={"team": "a", "size": 3, "hot": True},
    created_at=10.5,
    updated_at=11.5,
    lifetime=Lifetime(max_lifetime=60),
    clocks=Clocks(1, 2, 3, 4, 5, 6),
    state=State.FAILED,
    failure="it crashed",
    boot=BootInfo("firecracker", "kvm", "snapshot", "sha256:booted", (Mount(**MOUNT),)),
    placement=Placement("node", 7, "snap_durable", True, True, 8.5),
    halted_by="shutdown",
    has_long_id=False,
)


@contextmanager
def connected(location):
    url = f"sqlite:///{location}" if isinstance(location, Path) else location
    url = url.replace("postgresql://", "postgresql+psycopg://")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as tx:
        yield tx


@contextmanager
def at_revision(location, revision):
    """A database of that revision, with the organization `o`."""
    with connected(location) as tx:
        migrate(tx, revision)
        insert(tx, "organizations", {"id": "o", "name": "o", "created_at": 1})
        yield tx


def insert(tx, table, row):
    tx.execute(sa.Table(table, sa.MetaData(), autoload_with=tx).insert(), row)


def upgraded(location, read, *args):
    """Upgrade as a starting server does, and then read."""

    async def start(database):
        await env_sealing.seal_plain_env(database, VAULT)
        return await database.read(read, *args)

    with open_database(location) as database:
        return asyncio.run(start(database))


def test_a_sandbox_of_0008_keeps_every_field_and_has_its_env_sealed(location):
    with at_revision(location, "0008") as tx:
        assert {each["name"] for each in sa.inspect(tx).get_columns("sandboxes")} == set(FULL)
        insert(tx, "sandboxes", FULL)
        insert(tx, "sandboxes", MINIMAL)
    full = upgraded(location, sandboxes.get, "full")
    assert VAULT.env.open(full.config.sealed_env) == ENV
    assert replace(full, config=replace(full.config, sealed_env="")) == EXPECTED
    minimal = upgraded(location, sandboxes.get, "minimal")
    assert minimal.config == SandboxConfig(template="seed", shape=Shape(1, 1, 1))
    rows = upgraded(location, lambda tx: tx.execute(sa.select(tables.sandboxes)).all())
    assert ENV["TOKEN"] not in repr([tuple(row) for row in rows])


def test_a_sandbox_of_0009_keeps_every_field_and_the_rows_that_refer_to_it(location):
    sealed, since_0008 = VAULT.env.seal(ENV), {"halted_by": "crash", "has_long_id": True}
    with at_revision(location, "0009") as tx:
        tx.execute(tables.upgrade_steps.delete())
        insert(tx, "sandboxes", FULL | since_0008 | {"env": sealed})
        # That release stored JSON's null here, not SQL's.
        insert(tx, "sandboxes", MINIMAL | {"env": "", "ingress": sa.JSON.NULL, "datasets": []})
        insert(tx, "token_holders", {"sandbox_id": "full", "key_id": "key"})
    expected = replace(EXPECTED, config=replace(EXPECTED.config, sealed_env=sealed), **since_0008)
    assert upgraded(location, sandboxes.get, "full") == expected
    minimal = upgraded(location, sandboxes.get, "minimal")
    assert minimal.config == SandboxConfig(template="seed", shape=Shape(1, 1, 1))
    assert upgraded(location, lambda tx: tx.scalar(sa.select(tables.token_holders.c.key_id)))
    if isinstance(location, Path):
        with closing(sqlite3.connect(f"{location}.0009.backup")) as backup:
            [(kept,)] = backup.execute("SELECT env FROM sandboxes WHERE id = 'full'")
        assert json.loads(kept) == sealed


@pytest.mark.parametrize("last_revision", ["0008", "0009"])
def test_no_file_holds_plain_env_after_the_upgrade(tmp_path, last_revision):
    with at_revision(tmp_path / "db", "0008") as tx:
        insert(tx, "sandboxes", FULL)
        migrate(tx, last_revision)
    full = upgraded(tmp_path / "db", sandboxes.get, "full")
    assert VAULT.env.open(full.config.sealed_env) == ENV
    assert (tmp_path / f"db.{last_revision}.backup").exists()
    assert not [each for each in tmp_path.iterdir() if ENV["TOKEN"].encode() in each.read_bytes()]


@pytest.mark.parametrize("revision", ["0008", "0009"])
def test_nothing_is_migrated_while_an_older_replica_leads(location, revision):
    with at_revision(location, revision) as tx:
        insert(tx, "leases", {"name": "leader", "holder": "old", "expires_at": time.time() + 600})
    with pytest.raises(HostError, match="Stop every replica"), open_database(location):
        pass
    with connected(location) as tx:
        assert revision_of(tx) == revision


def test_older_sandboxes_lose_the_default_expiry_and_learn_who_halted_them(location):
    day, doomed = 86400, {"max_lifetime": 1, "max_lifetime_action": "delete"}
    pausing = {"stages": [{"condition": "access_idle", "after": 9, "action": "pause"}]}
    older = {
        "idle": ("suspended", {"suspended_expiry": 30 * day}, "key:pause key:wake server:suspend"),
        "own": ("suspended", {"suspended_expiry": 7 * day}, "key:pause server:suspend"),
        "crashed": ("failed", doomed, "server:found"),
        "staged": ("paused", {"idle": pausing}, "server:pause"),
    }

    with at_revision(location, "0008") as tx:
        for name, (state, lifetime, trail) in older.items():
            insert(tx, "sandboxes", MINIMAL | {"id": name, "state": state, "lifetime": lifetime})
            for index, (actor, verb) in enumerate(each.split(":") for each in trail.split()):
                event = {"id": f"{name}{index}", "organization_id": "o", "sandbox_id": name}
                event |= {"time": 1, "action": f"sandbox.{verb}", "actor": actor, "details": {}}
                insert(tx, "audit_events", event)
        migrate(tx)
        found = [sandboxes.get(tx, name) for name in older]
    assert [each.deletes_at for each in found] == [None, 7 * day, None, None]
    assert [each.halted_by for each in found] == ["shutdown", "user", "shutdown", "shutdown"]
    assert [each.lifetime.idle.has_wake_policy for each in found] == [False, False, False, True]
