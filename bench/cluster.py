"""What a cluster adds to a create and a command, and how placement and lists grow with it."""

import asyncio
import time
from contextlib import ExitStack, closing
from functools import partial

import sqlalchemy as sa

from bench.commands import in_turns
from bench.report import adds_at_most, at_most, compare
from spacebox.cli.bench.measurements import echo, milliseconds
from spacebox.config.settings import Settings
from spacebox.control.cluster.remote_lifecycle import RemoteLifecycle
from spacebox.control.cluster.scheduler import Scheduler
from spacebox.control.sandboxes.placement import place_and_insert
from spacebox.model.accounts import OrganizationLimits
from spacebox.model.network.policy import DENY_ALL
from spacebox.store import tables
from spacebox.store.connect import open_database
from spacebox.store.queries import accounts, sandboxes
from spacebox.store.queries.cluster import nodes
from tests.support.cluster.remote import RemoteHome, Services
from tests.support.cluster.simulated import add_node, new_sandbox
from tests.support.home import Home

SANDBOXES_PER_NODE = 200


def overhead(homes):
    def create(home):
        started = time.perf_counter()
        with home.create() as box:
            elapsed = (time.perf_counter() - started) * 1000
            echo(box)
        return elapsed

    single, cluster = in_turns(60, *(partial(create, home) for home in homes))
    compare("A create in a cluster", cluster, "One server", single, adds_at_most(15))
    jobs = [partial(milliseconds, partial(echo, home.create())) for home in homes]
    single, cluster = in_turns(300, *jobs)
    compare("A warm command in a cluster", cluster, "One server", single, adds_at_most(3))


def populate(tx, node_count):
    """All are one organization's, and running. Returns its id."""
    owner = accounts.add_organization(tx, "large", OrganizationLimits()).id
    sandboxes.insert(tx, model := new_sandbox(owner))
    template = dict(tx.execute(sa.select(tables.sandboxes)).one()._mapping) | {"state": "running"}
    for number in range(node_count):
        node_id = add_node(tx, f"node{number}", memory_mib=256 * 1024, vcpu=64)
        nodes.set_templates(tx, node_id, [model.config.template] * (number % 2))
        ids = (new_sandbox(owner).id for _ in range(SANDBOXES_PER_NODE))
        tx.execute(
            tables.sandboxes.insert(), [template | {"id": i, "node_id": node_id} for i in ids]
        )
        nodes.recount(tx, node_id)
    tx.execute(sa.text("ANALYZE"))
    return owner


async def scale(databases):
    hosting = RemoteLifecycle(None, Scheduler(Settings()), "bench", None)
    owners = {count: await database.write(populate, count) for count, database in databases.items()}
    work = {
        "List 100": lambda db, owner: db.read(sandboxes.page, owner, None, 100, ascending=False),
        "Place one": lambda db, o: db.write(place_and_insert, hosting, new_sandbox(o), DENY_ALL),
    }
    for name, job in work.items():
        samples = {count: [] for count in databases}
        for _ in range(220):
            for count, database in databases.items():
                started = time.perf_counter()
                await job(database, owners[count])
                samples[count].append((time.perf_counter() - started) * 1000)
        small, large = (each[20:] for each in samples.values())
        compare(f"{name}: 100,000 on 500 nodes", large, "10,000 on 50", small, at_most(2))


def run(scratch, quick):
    with closing(Services(scratch)) as services:
        with ExitStack() as stack:
            homes = {
                "one server": Home(scratch / "single"),
                "a replica and a node": RemoteHome(services, scratch / "cluster", lease_seconds=30),
            }
            for home in homes.values():
                stack.callback(home.start().close)
            overhead(homes.values())
        with ExitStack() as stack:
            urls = {count: services.here()[0].new_database() for count in (50, 500)}
            asyncio.run(scale({n: stack.enter_context(open_database(u)) for n, u in urls.items()}))
