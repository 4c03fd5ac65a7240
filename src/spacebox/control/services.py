"""Control's parts, wired together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from spacebox.control.access import Access
from spacebox.control.activity import Activity
from spacebox.control.build_runner import BuildRunner
from spacebox.control.builds import Builds
from spacebox.control.captures import Captures
from spacebox.control.changes import Changes
from spacebox.control.code import Code
from spacebox.control.commands import Commands
from spacebox.control.credentials import Credentials
from spacebox.control.egress import Egress
from spacebox.control.holds import Holds
from spacebox.control.housekeeping import keep_house
from spacebox.control.keys import Keys
from spacebox.control.policies import Policies
from spacebox.control.pools import Pools
from spacebox.control.ports import Ports
from spacebox.control.runner import Runner
from spacebox.control.sandboxes import Sandboxes
from spacebox.control.sessions import Sessions
from spacebox.control.snapshots import Snapshots
from spacebox.control.templates import Templates
from spacebox.control.timekeeper import Timekeeper
from spacebox.control.vault import Vault
from spacebox.control.watches import Watches
from spacebox.model.node import Node
from spacebox.model.settings import Settings
from spacebox.store import sandboxes
from spacebox.store.database import Database


@dataclass(frozen=True)
class Services:
    node: Node
    keys: Keys
    sandboxes: Sandboxes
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
    templates: Templates
    builds: Builds

    async def has_work(self) -> bool:
        """Whether any sandbox has a VM, or any operation or build is under way."""
        count, _ = await self.sandboxes.database.read(sandboxes.in_use)
        return count > 0 or not (self.sandboxes.runner.idle and self.builds.runner.idle)


@asynccontextmanager
async def open_services(
    database: Database, node: Node, settings: Settings, vault: Vault
) -> AsyncIterator[Services]:
    """Pick up where the last server left off. What is unfinished at the end waits for the next."""
    async with asyncio.TaskGroup() as tasks:
        changes, activity = Changes(), Activity()
        policies, captures = (
            Policies(database, node, settings, vault),
            Captures(database, node, changes),
        )
        runner = Runner(database, node, settings, changes, policies, captures, activity, tasks)
        service = Sandboxes(database, node, settings, changes, runner, policies, activity)
        access, sessions, pools = (
            Access(service),
            Sessions(service),
            Pools(database, node, settings),
        )
        templates = Templates(database, node, settings, policies, pools)
        build_runner = BuildRunner(templates, changes, vault, tasks)
        services = Services(
            node=node,
            keys=Keys(database),
            sandboxes=service,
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
            ports=Ports(sessions, access, vault),
            templates=templates,
            builds=Builds(database, build_runner),
        )
        await runner.recover()
        await build_runner.recover()
        timekeeper = Timekeeper(services.snapshots)
        jobs = (
            runner.follow_node(),
            services.holds.run(),
            timekeeper.run(),
            keep_house(database, node),
        )
        background = [tasks.create_task(job) for job in jobs]
        try:
            yield services
        finally:
            for task in background:
                task.cancel()
            runner.cancel()
            build_runner.stop()
