"""Control's parts, wired together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from spacebox.config.settings import Settings
from spacebox.control.accounts.audit import Audit
from spacebox.control.accounts.keys import Keys
from spacebox.control.cluster.node_admin import Nodes
from spacebox.control.commands.service import Commands
from spacebox.control.network.credentials import Credentials
from spacebox.control.network.egress import Egress
from spacebox.control.network.policies import Policies
from spacebox.control.operations.executor import OperationExecutor
from spacebox.control.operations.notifier import Notifier
from spacebox.control.retention import keep_house
from spacebox.control.sandboxes.access import Access
from spacebox.control.sandboxes.activity import Activity
from spacebox.control.sandboxes.admission_queue import AdmissionQueue
from spacebox.control.sandboxes.create import Creation
from spacebox.control.sandboxes.keepalives import Keepalives
from spacebox.control.sandboxes.lifetime_scheduler import LifetimeScheduler
from spacebox.control.sandboxes.long_ids import LongIds
from spacebox.control.sandboxes.placement import Hosting, OneHost
from spacebox.control.sandboxes.pools import Pools
from spacebox.control.sandboxes.service import Sandboxes
from spacebox.control.sessions.code import Code
from spacebox.control.sessions.ports import Ports
from spacebox.control.sessions.preview_tokens import PreviewTokens
from spacebox.control.sessions.service import Sessions
from spacebox.control.sessions.signed_tokens import Tokens
from spacebox.control.sessions.watches import Watches
from spacebox.control.snapshots.executor import SnapshotExecutor
from spacebox.control.snapshots.service import Snapshots
from spacebox.control.templates.build_executor import BuildExecutor
from spacebox.control.templates.builds import Builds
from spacebox.control.templates.datasets import Datasets
from spacebox.control.templates.service import Templates
from spacebox.model.errors import CapacityError
from spacebox.model.node import Node
from spacebox.model.records import Sandbox
from spacebox.store import env_sealing
from spacebox.store.database import Database
from spacebox.store.queries import sandboxes
from spacebox.util.vault import Vault


@dataclass(frozen=True)
class Services:
    node: Node
    nodes: Nodes
    keys: Keys
    sandboxes: Sandboxes
    creation: Creation
    commands: Commands
    code: Code
    holds: Keepalives
    credentials: Credentials
    egress: Egress
    access: Access
    snapshots: Snapshots
    pools: Pools
    sessions: Sessions
    watches: Watches
    ports: Ports
    tokens: Tokens
    passes: PreviewTokens
    long_ids: LongIds
    templates: Templates
    builds: Builds
    audit: Audit
    datasets: Datasets
    vault: Vault

    def node_of(self, sandbox: Sandbox) -> str:
        return sandbox.placement.node_id or self.node.info.id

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
    changes: Notifier,
    tasks: asyncio.TaskGroup,
    server_id: str,
) -> Services:
    activity, policies = Activity(), Policies(database, node, settings, vault)
    captures = SnapshotExecutor(database, node, changes, leader_sweeps=settings.role == "api")
    runner = OperationExecutor(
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
        creation=Creation(service, AdmissionQueue(changes, settings.max_waiting_creates), vault),
        access=access,
        commands=Commands(sessions, access),
        code=Code(access),
        holds=Keepalives(service),
        credentials=Credentials(database, vault, policies),
        egress=Egress(service),
        snapshots=Snapshots(service, captures),
        pools=pools,
        sessions=sessions,
        watches=Watches(sessions, access),
        ports=Ports(sessions, access),
        tokens=tokens,
        passes=PreviewTokens(tokens),
        long_ids=LongIds(vault),
        templates=templates,
        builds=Builds(database, BuildExecutor(templates, changes, vault)),
        audit=Audit(database),
        datasets=Datasets(templates),
        vault=vault,
    )


async def lead(services: Services) -> None:
    """The work that only one server does at a time."""
    await services.holds.expect_all()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(LifetimeScheduler(services.snapshots).run())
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
    await env_sealing.seal_plain_env(database, vault)
    async with asyncio.TaskGroup() as tasks:
        hosting = OneHost(node.info, settings)
        services = wire(database, node, hosting, settings, vault, Notifier(), tasks, "server")
        await services.sandboxes.runner.recover()
        await services.datasets.give_up_uploads()
        await services.templates.collect()
        with running(services, tasks, lead(services)):
            yield services
