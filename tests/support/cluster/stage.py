"""Real control and a node's real turn-taking, over pretended VMs and storage that a test steers."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.control.cluster.node import ClusterNode
from spacebox.control.cluster.node_controller import NodeController
from spacebox.control.cluster.registry import NodeRegistry
from spacebox.control.cluster.remote_lifecycle import RemoteLifecycle
from spacebox.control.cluster.scheduler import Scheduler
from spacebox.control.network.policies import read_egress
from spacebox.control.operations.notifier import Notifier
from spacebox.control.sandboxes.placement import place_and_insert
from spacebox.control.services import Control
from spacebox.model.accounts import OrganizationLimits
from spacebox.model.cluster import Inventory
from spacebox.model.errors import SpaceboxError
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.spec import BootInfo, SandboxReport, SnapshotInfo
from spacebox.node.cluster.fenced_lifecycle import FencedLifecycle, OperationSerializer
from spacebox.node.cluster.generations import Generations
from spacebox.node.network.manager import Network
from spacebox.rpc.services import LIFECYCLE
from spacebox.store.queries import accounts, sandboxes
from spacebox.util.vault import Vault
from tests.support.cluster.simulated import add_node, new_sandbox


async def nothing(*_):
    return []


async def no_names(_):
    return {}


def _becoming(state):
    async def change(self, sandbox_id, config=None, egress=None, **_):
        if egress:
            await self.before_boot(sandbox_id)
            await self.set_network(sandbox_id, egress)
        if state is State.RUNNING and self.cannot_wake:
            self.states[sandbox_id] = State.FAILED
            raise SpaceboxError("the guest did not wake")
        self.states[sandbox_id] = state
        return BootInfo("qemu", "tcg", "snapshot", "digest") if state is State.RUNNING else None

    return change


class Vms:
    def __init__(self):
        self.states, self.cannot_wake = {}, False
        self.network = Network(None, None)

    @property
    def egress(self):
        return self.network._egress

    start = restore = _becoming(State.RUNNING)
    suspend = _becoming(State.SUSPENDED)
    pause, stop = _becoming(State.PAUSED), _becoming(State.STOPPED)
    check_room = delete_snapshot = before_boot = publish_volumes = nothing

    async def create(self, sandbox_id, config, egress):
        return await self.start(sandbox_id, config, egress)

    async def ensure_created(self, sandbox_id, config):
        await self.suspend(sandbox_id)

    async def report(self, sandbox_id):
        return SandboxReport(sandbox_id, state) if (state := self.states.get(sandbox_id)) else None

    async def snapshot(self, sandbox_id, *_, **__):
        return SnapshotInfo(self.states[sandbox_id] is not State.STOPPED, 1)

    async def release_volumes(self, sandbox_id, release, *, flush):
        await self.stop(sandbox_id)
        await self.publish_volumes()
        return dict.fromkeys(release.versions, 1)

    async def set_network(self, sandbox_id, egress):
        await self.network.set_egress(sandbox_id, egress)

    async def evict(self, sandbox_id):
        self.states.pop(sandbox_id, None)

    set_aside = evict

    async def delete(self, sandbox_id):
        await self.evict(sandbox_id)
        await self.network.forget(sandbox_id)


class Host:
    """A node's cache, and its peer too. Replace `publish` to make storage fail."""

    pools = delete_snapshot = publish = nothing

    def __init__(self, home):
        home.mkdir()
        self.vms, self.generations = Vms(), Generations(Paths(home, home))
        self.restart()

    def restart(self):
        self.vms.egress.clear()
        self.turns = OperationSerializer(self.vms, self, self.generations)
        self.set_network = self.turns.set_network

    def fetched(self, _):
        return nullcontext()

    pinned = fetched

    def stub(self, service, scope=None):
        return FencedLifecycle(self.turns, scope) if service is LIFECYCLE else self

    async def report(self, sandbox_id):
        report = await self.vms.report(sandbox_id)
        return report and replace(report, generation=self.generations.of(sandbox_id))


class Stage:
    def __init__(self, database, directory, tasks, settings):
        self.database, self._directory, self._tasks = database, directory, tasks
        self.settings, self.hosts, self.replicas = settings, {}, []
        self._clients = SimpleNamespace(database=database, peer=lambda node: self.hosts[node.id])
        self._clients.info = SimpleNamespace(
            built_in_templates={"seed": None}, network_obstacle=None
        )
        self._catalog = SimpleNamespace(delete=nothing, exists=nothing, names=no_names)
        self._notifier, self._vault = Notifier(recheck=0.05), Vault(bytes(32))
        self._egress_of = partial(read_egress, database, settings, self._vault)
        self.hosting = RemoteLifecycle(self._clients, Scheduler(settings), "first", self._egress_of)
        control = self._control("first", self.hosting, self._notifier)
        self.services = control.services
        self.controller = NodeController(
            database=database,
            settings=settings,
            notifier=self._notifier,
            hosting=self.hosting,
            activity=control.activity,
            executor=control.executor,
        )
        self.registry = NodeRegistry(
            database,
            self._clients,
            self._catalog,
            self.services,
            self._notifier,
            self._vault,
            "",
            control.executor.schedule,
        )

    def replica(self, name):
        hosting = RemoteLifecycle(self._clients, Scheduler(self.settings), name, self._egress_of)
        return self._control(name, hosting, Notifier(recheck=0.05)).services

    def _control(self, name, hosting, notifier):
        node = ClusterNode(hosting, None, self._catalog, notifier)
        self.replicas.append(
            Control(
                database=self.database,
                node=node,
                hosting=hosting,
                settings=self.settings,
                vault=self._vault,
                notifier=notifier,
                tasks=self._tasks,
                server_id=name,
            )
        )
        return self.replicas[-1]

    async def node(self, name, **options):
        self.hosts[name] = Host(self._directory / name)
        await self.database.write(add_node, name, **options)
        return self.hosts[name]

    async def heartbeat(self, name):
        host = self.hosts[name]
        reports = [await host.report(each) for each in host.vms.states]
        await self.registry.heartbeat(name, Inventory(reports, [], [], [], False, True))

    async def create(self, *then, policy=DENY_ALL, **config):
        sandbox = new_sandbox(self.owner, **config)
        await self.database.write(place_and_insert, self.hosting, sandbox, policy)
        await self.database.write(sandboxes.set_policy, sandbox.id, policy)
        for action in (Action.CREATE, *then):
            assert (await self.act(sandbox.id, action)).error is None
        return sandbox.id

    async def act(self, sandbox_id, action):
        operation = await self.services.sandboxes.act(self.owner, sandbox_id, action)
        return await self.services.operations.get(self.owner, operation.id, 60)

    async def get(self, sandbox_id):
        return await self.database.read(sandboxes.get, sandbox_id)

    async def settled(self):
        while not all(each.executor.idle for each in self.replicas):
            await asyncio.sleep(0.01)


@asynccontextmanager
async def staged(database, directory, role="api", **settings):
    async with asyncio.TaskGroup() as tasks:
        settings = Settings(warm_pool_size=0, **settings).model_copy(update={"role": role})
        stage = Stage(database, directory, tasks, settings)
        stage.owner = (
            await database.write(accounts.add_organization, "o", OrganizationLimits())
        ).id
        try:
            yield stage
        finally:
            for each in stage.replicas:
                each.executor.cancel()
