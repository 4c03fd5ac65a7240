"""One replica of a cluster's API, wired together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from spacebox.blobs.catalog import Catalog
from spacebox.config.settings import Settings
from spacebox.control.cluster.builder import ClusterBuilder
from spacebox.control.cluster.event_bus import EventBus, Outbox
from spacebox.control.cluster.leadership import Leadership
from spacebox.control.cluster.node import ClusterNode
from spacebox.control.cluster.node_admin import NODES
from spacebox.control.cluster.node_clients import NodeClients
from spacebox.control.cluster.node_controller import NodeController
from spacebox.control.cluster.registry import NodeRegistry
from spacebox.control.cluster.remote_lifecycle import RemoteLifecycle
from spacebox.control.cluster.scheduler import Scheduler
from spacebox.control.cluster.storage import StorageCollector
from spacebox.control.network.policies import read_egress
from spacebox.control.operations.notifier import Notifier
from spacebox.control.services import Control, Services
from spacebox.model.errors import SpaceboxError
from spacebox.model.ids import new_id
from spacebox.rpc import server
from spacebox.rpc.services import API, REGISTRY
from spacebox.rpc.tls import Identity
from spacebox.store import env_sealing
from spacebox.store.database import Database
from spacebox.util.tasks import periodic, with_timeout
from spacebox.util.vault import Vault

# A replica can die between a commit and its announcement.
_RECHECK_SECONDS = 3
_COLLECT_SECONDS = 30
_FIRST_SECONDS = 600
_SWEEP_SECONDS = 6 * 3600


@asynccontextmanager
async def open_replica(
    database: Database, catalog: Catalog, settings: Settings, secret_key: bytes, cluster_key: bytes
) -> AsyncIterator[Services]:
    member, api = Identity.of(cluster_key, "cluster"), Identity.of(secret_key, "api")
    server_id, outbox = new_id("api"), Outbox()
    leadership = Leadership(database, server_id, settings.lease_seconds)
    clients = NodeClients(database, settings, api, member.root)
    vault = Vault(secret_key)
    egress_of = partial(read_egress, database, settings, vault)
    lifecycle = RemoteLifecycle(clients, Scheduler(settings), server_id, egress_of)
    builder = ClusterBuilder(clients, catalog, leadership.is_leading)
    notifier = Notifier(outbox.add, _RECHECK_SECONDS)
    node = ClusterNode(lifecycle, builder, catalog, notifier)

    async def duties() -> None:
        controller = NodeController(
            database=database,
            settings=settings,
            notifier=notifier,
            hosting=lifecycle,
            activity=control.activity,
            executor=control.executor,
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(control.lead())
            group.create_task(controller.run())
            group.create_task(_every(settings.lease_seconds, services.keepalives.expect_all))
            for chore in (control.snapshot_executor.sweep, services.templates.collect):
                group.create_task(_every(_COLLECT_SECONDS, chore))
            for chore in (StorageCollector(database, catalog).collect, builder.collect_uploads):
                group.create_task(_every(_SWEEP_SECONDS, chore))

    async def follow_nodes() -> None:
        while True:
            news = notifier.next(NODES)
            with suppress(SpaceboxError):
                await clients.refresh()
            with suppress(TimeoutError):
                await with_timeout(news.wait(), settings.lease_seconds)

    await env_sealing.seal_plain_env(database, vault)
    await leadership.renew()
    await clients.refresh()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(leadership.resign)
        stack.push_async_callback(clients.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        control = Control(
            database=database,
            node=node,
            hosting=lifecycle,
            settings=settings,
            vault=vault,
            notifier=notifier,
            tasks=tasks,
            server_id=server_id,
        )
        services = control.services
        relay = EventBus(database, outbox, notifier, control.activity, leadership.is_leading)
        jobs = (
            *(leadership.keep(), leadership.while_leading(duties), follow_nodes()),
            *(relay.send(), relay.receive(), relay.store_clocks()),
        )
        stack.enter_context(control.running(*jobs))
        registry = NodeRegistry(
            database=database,
            clients=clients,
            catalog=catalog,
            services=services,
            notifier=notifier,
            vault=vault,
            api_certificate=api.root.decode(),
            schedule=node.changed.put_nowait,
        )
        handlers = {REGISTRY: server.always(registry)}
        await stack.enter_async_context(
            server.serving(API, settings.cluster_listen, member, member.root, handlers)
        )
        yield services


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    first = min(seconds, _FIRST_SECONDS)
    await periodic(seconds, chore, first=first, warning=f"{chore.__qualname__} is held up")
