import asyncio
import time

from spacebox.config.loader import read_settings
from spacebox.control import retention
from spacebox.node.host_assets import AssetBuilder
from spacebox.node.local import LocalNode
from spacebox.store.connect import open_database
from spacebox.util.vault import EnvVault


def test_pruning_forgets_old_commands_but_not_running_ones(make_home):
    home = make_home().start()
    box = home.create()
    box.run("true")
    running = box.start(["sleep", "999"])
    asleep = home.create()
    waiting = asleep.start(["sleep", "999"])
    asleep.suspend()
    home.kill()
    for table, column in (("sessions", "updated_at"), ("idempotency_keys", "created_at")):
        home.query(f"UPDATE {table} SET {column} = {column} - 8 * 86400")

    settings = read_settings(home.paths.settings, home.env, {})

    async def prune(host, database):
        async with LocalNode.open(home.paths, host, settings, 1, EnvVault(bytes(32))) as node:
            await retention.prune(database, node, time.time())

    with open_database(home.paths.database) as database:
        asyncio.run(prune(AssetBuilder(home.paths, settings).build(), database))
    assert home.query("SELECT id FROM sessions ORDER BY id") == [(running.id,), (waiting.id,)]
    assert home.query("SELECT * FROM idempotency_keys") == []
