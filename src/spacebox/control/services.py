"""Control's parts, wired together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from spacebox.control.access import Access
from spacebox.control.activity import Activity
from spacebox.control.audit import Audit
from spacebox.control.build_runner import BuildRunner
from spacebox.control.builds import Builds
from spacebox.control.captures import Captures
from spacebox.control.changes import Changes
from spacebox.control.code import Code
from spacebox.control.commands import Commands
from spacebox.control.creation import Creation
from spacebox.control.credentials import Credentials
from spacebox.control.datasets import Datasets
from spacebox.control.egress import Egress
from spacebox.control.holds import Holds
from spacebox.control.hosting import Hosting, OneHost
from spacebox.control.housekeeping import keep_house
from spacebox.control.keys import Keys
from spacebox.control.long_ids import LongIds
from spacebox.control.nodes import Nodes
from spacebox.control.passes import Passes
from spacebox.control.policies import Policies
from spacebox.control.pools import Pools
from spacebox.control.ports import Ports
from spacebox.control.runner import Runner
from spacebox.control.sandboxes import Sandboxes
from spacebox.control.sessions import Sessions
from spacebox.control.snapshots import Snapshots
from spacebox.control.templates import Templates
from spacebox.control.timekeeper import Timekeeper
from spacebox.control.tokens import Tokens
from spacebox.control.waiting import WaitingRoom
from spacebox.control.watches import Watches
from spacebox.model.errors import CapacityError
from spacebox.model.node import Node
from spacebox.model.records import Sandbox
from spacebox.model.settings import Settings
from spacebox.model.vault import Vault
from spacebox.store import sandboxes, sealing
from spacebox.store.database import Database


@dataclass(frozen=True)
class Services:
    node: Node
    nodes: Nodes
    keys: Keys
    sandboxes: Sandboxes
    creation: Creation
    commands: Commands
    code: Code
    holds: Holds
    credentials: Credentials
    egress: Egress
    access: Access
    snapshots: Snapshots
    pools: Pools
    sessions: Sessions
    watches: Watches
    ports: Ports
    tokens: Tokens
    passes: Passes
    long_ids: LongIds
    templates: Templates
    builds: Builds
    audit: Audit
    datasets: Datasets
    vault: Vault

    def node_of(self, sandbox: Sandbox) -> str:
        return sandbox.where.node_id or self.node.info.id

    async def check_ready(self) -> None:
        """Raises UnavailableError unless the database answers and the disk has room."""
        await self.sandboxes.database.read(sandboxes.state_of, "")
        try:
            await self.node.check_room(self.sandboxes.settings.default_shape)
        except CapacityError as error:
            if error.details.get("resource") == "disk":  # Creates can wait for memory.
                raise

    async def has_work(self) -> bool:
        """Whether any sandbox has a VM, or any operation or build is under way."""
        count, _ = await self.sandboxes.database.read(sandboxes.in_use)
        return count > 0 or not (self.sandboxes.runner.idle and self.builds.runner.idle)


def wire(
    database: Database,
    node: Node,
    hosting: Hosting,
    settings: Settings,
    vault: Vault,
    changes: Changes,
    tasks: asyncio.TaskGroup,
    server_id: str,
) -> Services:
    activity, policies = Activity(), Policies(database, node, settings, vault)
    captures = Captures(database, node, changes, leader_sweeps=settings.role == "api")
    runner = Runner(
        database, node, hosting, changes, policies, captures, activity, tasks, server_id
    )
    service = Sandboxes(database, node, settings, changes, runner, policies, activity, hosting)
    access, sessions = Access(service), Sessions(service, vault)
    pools = Pools(database, node, settings)
    templates = Templates(database, node, settings, policies, pools)
    tokens = Tokens(database, vault)
    return Services(
        node=node,
        nodes=Nodes(database, changes),
        keys=Keys(database),
        sandboxes=service,
        creation=Creation(service, WaitingRoom(changes, settings.max_waiting_creates), vault),
        access=access,
        commands=Commands(sessions, access),
        code=Code(access),
        holds=Holds(service),
        credentials=Credentials(database, vault, policies),
        egress=Egress(service),
        snapshots=Snapshots(service, captures),
        pools=pools,
        sessions=sessions,
        watches=Watches(sessions, access),
        ports=Ports(sessions, access),
        tokens=tokens,
        passes=Passes(tokens),
        long_ids=LongIds(vault),
        templates=templates,
        builds=Builds(database, BuildRunner(templates, changes, vault)),
        audit=Audit(database),
        datasets=Datasets(templates),
        vault=vault,
    )


async def lead(services: Services) -> None:
    """The work that only one server does at a time."""
    await services.holds.expect_all()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Timekeeper(services.snapshots).run())
        tasks.create_task(services.builds.runner.run())
        tasks.create_task(services.templates.meter.run())
        tasks.create_task(keep_house(services.sandboxes))


@contextmanager
def running(
    services: Services, tasks: asyncio.TaskGroup, *jobs: Coroutine[Any, Any, None]
) -> Iterator[None]:
    """What is unfinished at the end waits for the next server."""
    runner = services.sandboxes.runner
    always = runner.follow_node(), services.holds.run(), services.creation.waiting.run()
    background = [
        tasks.create_task(job) for job in (*always, services.keys.revocations.run(), *jobs)
    ]
    try:
        yield
    finally:
        for task in background:
            task.cancel()
        runner.cancel()


@asynccontextmanager
async def open_services(
    database: Database, node: Node, settings: Settings, vault: Vault
) -> AsyncIterator[Services]:
    """For a single server, which picks up where the last one left off."""
    await sealing.seal_plain_env(database, vault)
    async with asyncio.TaskGroup() as tasks:
        hosting = OneHost(node.info, settings)
        services = wire(database, node, hosting, settings, vault, Changes(), tasks, "server")
        await services.sandboxes.runner.recover()
        await services.datasets.give_up_uploads()
        await services.templates.collect()
        with running(services, tasks, lead(services)):
            yield services
