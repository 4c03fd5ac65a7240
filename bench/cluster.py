"""What a cluster adds to a create and a command, and how placement and lists grow with it."""

import asyncio
import time
from contextlib import ExitStack, closing

import sqlalchemy as sa

from bench.report import row, timed, verdict
from spacebox.control.cluster.lives import Lives
from spacebox.control.cluster.placement import Placement
from spacebox.control.hosting import admit
from spacebox.model.accounts import Limits
from spacebox.model.policy import DENY_ALL
from spacebox.model.settings import Settings
from spacebox.store import accounts, nodes, sandboxes, tables
from spacebox.store.database import Database
from tests.cluster.remote import RemoteHome, Services
from tests.cluster.simulated import add_node, new_sandbox
from tests.support import Home

COMMAND = ["sh", "-c", "echo hi"]
SANDBOXES_PER_NODE = 200


def added(what, samples, target):
    single, cluster = (row(f"{what}, {kind}", each) for kind, each in samples.items())
    print(f"  adds {cluster - single:.1f} ms (target: at most {target} ms)\n", flush=True)


def overhead(homes):
    creates, commands = ({kind: [] for kind in homes} for _ in range(2))
    for _ in range(62):
        for kind, home in homes.items():
            started = time.perf_counter()
            box = home.create()
            creates[kind].append(time.perf_counter() - started)
            box.run(COMMAND).check()
            box.delete()
    added("a create", {kind: each[2:] for kind, each in creates.items()}, 15)
    boxes = {kind: home.create() for kind, home in homes.items()}
    for _ in range(320):
        for kind, box in boxes.items():
            commands[kind].append(timed(lambda box=box: box.run(COMMAND).check()))
    added("a warm command", {kind: each[20:] for kind, each in commands.items()}, 3)


def populate(tx, node_count):
    """All are one organization's, and running. Returns its id."""
    owner = accounts.add_organization(tx, "large", Limits()).id
    sandboxes.insert(tx, model := new_sandbox(owner))
    template = dict(tx.execute(sa.select(tables.sandboxes)).one()._mapping) | {"state": "running"}
    for number in range(node_count):
        node_id = add_node(tx, f"node{number}", memory_mib=256 * 1024, vcpu=64)
        nodes.set_templates(tx, node_id, [model.spec.template] * (number % 2))
        ids = (new_sandbox(owner).id for _ in range(SANDBOXES_PER_NODE))
        tx.execute(
            tables.sandboxes.insert(), [template | {"id": i, "node_id": node_id} for i in ids]
        )
        nodes.recount(tx, node_id)
    tx.execute(sa.text("ANALYZE"))
    return owner


async def scale(databases):
    hosting = Lives(None, Placement(Settings()), "bench")
    owners = {count: await database.write(populate, count) for count, database in databases.items()}
    work = {
        "list 100": lambda db, owner: db.read(sandboxes.page, owner, None, 100, ascending=False),
        "place and store one": lambda db, o: db.write(admit, hosting, new_sandbox(o), DENY_ALL),
    }
    for name, job in work.items():
        samples = {count: [] for count in databases}
        for _ in range(220):
            for count, database in databases.items():
                started = time.perf_counter()
                await job(database, owners[count])
                samples[count].append(time.perf_counter() - started)
        small, large = (
            row(f"{name}, {count * SANDBOXES_PER_NODE} on {count} nodes", each[20:])
            for count, each in samples.items()
        )
        verdict(large / small, "at most 2")


def run(scratch, quick):
    with closing(Services(scratch)) as services:
        with ExitStack() as stack:
            homes = {
                "one server": Home(scratch / "single"),
                "a replica and a node": RemoteHome(services, scratch / "cluster", lease_seconds=30),
            }
            for home in homes.values():
                stack.callback(home.start().close)
            overhead(homes)
        with ExitStack() as stack:
            urls = {count: services.here()[0].new_database() for count in (50, 500)}
            asyncio.run(scale({n: stack.enter_context(Database.open(u)) for n, u in urls.items()}))
