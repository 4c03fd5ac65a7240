"""Control on both databases, with a node that does nothing and a clock that the test sets."""

import asyncio
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import sqlalchemy as sa

from spacebox.config.settings import Settings
from spacebox.control import health, retention
from spacebox.control.operations.notifier import Notifier
from spacebox.control.sandboxes.create import CreateRequest
from spacebox.control.sandboxes.placement import OneHost
from spacebox.control.services import Control
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.model.audit import AuditFilter, CredentialUse
from spacebox.model.ids import new_id, new_uuid
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import Build
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.spec import MIB, BootInfo, NodeInfo, SandboxConfig, SandboxReport, Shape
from spacebox.store import pruning, tables
from spacebox.store.backends import sqlite
from spacebox.store.connect import open_database
from spacebox.store.queries import audit, builds, kv, templates
from spacebox.util.vault import Vault
from tests.support.cluster.services import Postgres

DAY = 24 * 3600
SETTINGS = Settings(warm_pool_size=0, audit_retention_seconds=8 * DAY)


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as service:
        yield service.start()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def play(request, tmp_path):
    location = tmp_path / "db"
    if request.param == "postgres":
        location = request.getfixturevalue("postgres").new_database()

    async def stage(database, scene):
        node = AsyncMock()
        node.info = NodeInfo("n", "qemu", "tcg", 2**20, 0, None, {"seed": Shape(1, 512, 512)})
        node.create.return_value = BootInfo("qemu", "tcg", "snapshot", "digest")
        node.report.side_effect = lambda each: SandboxReport(each, State.RUNNING)
        node.processes.return_value.running.return_value = node.readings.return_value = []
        async with asyncio.TaskGroup() as tasks:
            control = Control(
                database=database,
                node=node,
                hosting=OneHost(node.info, SETTINGS),
                settings=SETTINGS,
                vault=Vault(bytes(32)),
                notifier=Notifier(),
                tasks=tasks,
                server_id="server",
            )
            services = control.services
            _, key = await services.keys.create("o", "k")
            owner = (await services.keys.identify(key)).organization.id
            await scene(
                SimpleNamespace(
                    **vars(services),
                    database=database,
                    node=node,
                    executor=control.executor,
                    owner=owner,
                )
            )

    with open_database(location) as database:
        yield lambda scene: asyncio.run(stage(database, scene))


@pytest.fixture
def advance(monkeypatch):
    ahead, real = [0], time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + sum(ahead) * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    return ahead.append


def once():
    return IdempotencyKey(new_uuid(), "print")


async def create(it):
    new = CreateRequest(
        config=SandboxConfig(template="seed"), network_policy=DENY_ALL, lifetime=lambda same: same
    )
    return (await it.operations.outcome(await it.creator.create(it.owner, new, once()))).sandbox_id


async def act(it, box, action):
    return await it.operations.outcome(await it.sandboxes.act(it.owner, box, action, once()))


async def prune(it):
    await retention.prune(it.database, it.node, time.time(), SETTINGS.audit_retention_seconds)


def rows(tx):
    count = sa.select(sa.func.count())
    return {name: tx.scalar(count.select_from(t)) for name, t in tables.metadata.tables.items()}


async def work_a_day(it, resident):
    def build(tx):
        [template], build_id = templates.find(tx, name="built"), new_id("build")
        builds.insert(tx, Build(build_id, template.id, "queued", time.time()), b"", [])
        for _ in range(12):
            builds.append_log(tx, build_id, "output " * 300)
        builds.finish(tx, build_id, "failed", error="no")

    box = await create(it)
    await it.audit.record_token_issue(await it.sandboxes.get(it.owner, box))
    for each in (box, resident) * 10:
        await it.sessions.create(it.owner, each, "process", Command(["true"] * 50), once())
    await act(it, resident, Action.WAKE)
    await act(it, box, Action.DELETE)
    await it.keys.revoke((await it.keys.create("o", "daily"))[0].id)
    await it.credentials.create(it.owner, new_uuid(), "never used", None, ephemeral=True)
    used = await it.credentials.create(it.owner, new_uuid(), "value", None, ephemeral=False)
    await it.audit.record_credential_uses(
        [CredentialUse(new_uuid(), it.owner, box, used.id, "h", 1, 0, 0)]
    )
    await it.credentials.delete(it.owner, used.id)
    await it.kv.put(it.owner, new_uuid(), {})
    await it.database.write(build)


def test_steady_load_leaves_every_table_and_the_file_flat(play, advance, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 7)  # So that a day's rows take several.

    def pages(tx):
        return (
            tx.exec_driver_sql("PRAGMA page_count").scalar() if tx.dialect.name == "sqlite" else 0
        )

    async def scene(it):
        resident, days = await create(it), []
        await it.templates.put(it.owner, "built", None, None, None, replacing=False)
        for _ in range(24):
            await work_a_day(it, resident)
            advance(DAY - 60)
            await prune(it)
            advance(60)
            days.append((await it.database.read(rows), await it.database.read(pages)))
        (early, _), (settled, size), (last, last_size) = days[2], days[11], days[-1]
        assert early["audit_events"] < settled["audit_events"]
        assert early["build_logs"] < settled["build_logs"]
        assert last == settled
        assert last_size <= size * 1.03

    play(scene)


def test_a_command_is_one_transaction_with_its_event(play, monkeypatch):
    async def scene(it):
        box, modes, submit = await create(it), [], it.database._submit
        while not it.executor.idle:
            await it.database.read(rows)
        monkeypatch.setattr(it.database, "_submit", lambda m, j: modes.append(m) or submit(m, j))
        handle, _ = await it.sessions.create(it.owner, box, "process", Command(["true"]), once())
        assert modes == ["unsynced"]
        [event], _ = await it.audit.page(it.owner, AuditFilter(action="command"), None, 9)
        assert event.target == handle.session.id

    play(scene)


def test_an_idle_sandbox_s_operations_go_on_counting(play, advance):
    """Or its node would take the next for one that is stale."""

    async def scene(it):
        before = await act(it, box := await create(it), Action.WAKE)
        advance(30 * DAY)
        await prune(it)
        assert (await it.database.read(rows))["operations"] == 1
        assert (await act(it, box, Action.WAKE)).position == before.position + 1

    play(scene)


def test_a_retention_of_zero_keeps_the_trail(play, advance):
    async def scene(it):
        advance(10_000 * DAY)
        await retention.prune(it.database, it.node, time.time(), 0)
        assert (await it.database.read(rows))["audit_events"] == 2

    play(scene)


def test_a_search_looks_only_so_far_and_misses_nothing(play, monkeypatch):
    monkeypatch.setattr(audit, "SCANNED", 10)

    async def scene(it):
        def fill(tx):
            for number in range(100):
                audit.record(tx, it.owner, "common.x" if number % 11 else "rare.x", str(number))

        await it.database.write(fill)
        pages, before = [], None
        while not pages or before:
            found, before = await it.audit.page(it.owner, AuditFilter("rare"), before, 5)
            pages.append([int(each.target) for each in found])
        assert [each for page in pages for each in page] == list(range(99, -1, -11))
        assert len(pages) >= 9

    play(scene)


def test_a_total_that_is_reported_again_or_late_changes_nothing(play):
    async def scene(it):
        for owner, requests in ((it.owner, 2), (it.owner, 5), (it.owner, 3), ("unknown", 9)):
            use = CredentialUse(f"of {owner}", owner, new_id("sbx"), "c", "h", requests, 1, 2)
            await it.audit.record_credential_uses([use, use])
        [event], _ = await it.audit.page(it.owner, AuditFilter("credential"), None, 9)
        assert event.details["requests"] == 5

    play(scene)


def test_a_database_that_hangs_does_not_hold_a_scrape_up(play, monkeypatch):
    monkeypatch.setattr(health, "_TIMEOUT_SECONDS", 0.01)

    async def scene(it):
        monkeypatch.setattr(it.database, "read", lambda *_: asyncio.Future())
        [up] = await it.health.gauges()
        assert (up.name, up.value) == ("spacebox_database_up", False)

    play(scene)


def test_the_write_ahead_log_shrinks_after_a_large_transaction(tmp_path):
    async def scene(database):
        await database.write(
            lambda tx: tx.execute(
                tables.organizations.insert(), {"id": "o", "name": "o", "created_at": 0}
            )
        )
        await database.write(kv.put, "o", "large", {"text": "x" * 20 * MIB})
        assert (tmp_path / "db-wal").stat().st_size > 20 * MIB
        await database.write(kv.put, "o", "small", {})
        assert (tmp_path / "db-wal").stat().st_size <= sqlite.WAL_BYTES

    with open_database(tmp_path / "db") as database:
        asyncio.run(scene(database))


def test_a_shelf_keeps_no_lock_for_what_it_does_not_hold(tmp_path):
    artifacts = ArtifactCache(tmp_path)
    for number in range(9):
        artifacts.get(f"key{number}", lambda _: None)
        artifacts.keep_newest(2)
    with pytest.raises(ZeroDivisionError):
        artifacts.get("broken", lambda _: 1 / 0)
    assert len(list(tmp_path.glob(".*"))) == len(artifacts.folders()) == 2
