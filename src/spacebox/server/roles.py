"""Wires together the two kinds of process that a cluster has."""

import asyncio
import gc
import os
import signal
import socket
from contextlib import suppress

import structlog
import uvloop
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from spacebox.api.app import create_app
from spacebox.api.common import metrics
from spacebox.api.common.access_log import AccessLog
from spacebox.api.common.middleware import bearer
from spacebox.blobs.catalog import Catalog
from spacebox.blobs.storage import Storage
from spacebox.blobs.transfers import Transfers
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.control.cluster.replica import open_replica
from spacebox.control.cluster.storage import StorageCollector
from spacebox.host.disk import space
from spacebox.host.setup import systemd
from spacebox.model.errors import CapacityError, HostError, UnavailableError
from spacebox.node.cluster.membership import Membership
from spacebox.node.host_assets import HostAssets
from spacebox.orphans import new_database
from spacebox.server import notices, startup, tls
from spacebox.server.listener import HttpServer, listen, url_of
from spacebox.store import inventory
from spacebox.store.connect import open_database
from spacebox.store.database import Database
from spacebox.util.tasks import background_task

log = structlog.get_logger()


def serve_api(settings: Settings) -> None:
    startup.configure_process(settings)
    keys = startup.read_key(settings.secret_key_file), startup.read_key(settings.cluster_key_file)
    if keys[0] == keys[1]:
        raise HostError("the secret key must differ from the cluster key, which every node has")
    identity = tls.load(settings)
    with listen(settings) as listener, open_database(str(settings.database_url)) as database:
        uvloop.run(_serve_api(settings, database, listener, identity, *keys))


def serve_node(paths: Paths, settings: Settings) -> None:
    startup.configure_process(settings)
    key = startup.read_key(settings.cluster_key_file)
    identity = tls.load(settings)
    with listen(settings) as listener:
        host = startup.host_assets(paths, settings, for_others=True)
        uvloop.run(_serve_node(paths, settings, host, listener, identity, key))


async def _serve_api(
    settings: Settings,
    database: Database,
    listener: socket.socket,
    identity: tls.Identity | None,
    secret: bytes,
    cluster: bytes,
) -> None:
    catalog = Catalog(await _storage(settings))
    # If storage is away we start all the same, which deletes nothing, and the next start asks.
    with suppress(UnavailableError):
        if await database.read(inventory.is_new):
            used = await StorageCollector(database, catalog).orphans()
            await new_database.admit(database, settings, settings.storage_url if used else None)
    async with open_replica(database, catalog, settings, secret, cluster) as services:
        http = HttpServer(AccessLog(create_app(services)), identity)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, http.stop)
        for notice in notices.of_listener(settings):
            log.warning(notice)
        gc.freeze()
        log.info("listening", url=url_of(listener, identity), nodes=settings.cluster_listen)
        systemd.notify_ready()
        await http.serve([listener])


async def _serve_node(
    paths: Paths,
    settings: Settings,
    host: HostAssets,
    listener: socket.socket,
    identity: tls.Identity | None,
    key: bytes,
) -> None:
    transfers = Transfers(await _storage(settings), paths.home / "shared")
    membership, leaving = Membership(paths, settings, host, transfers, key), asyncio.Event()

    def is_ready() -> bool:
        try:
            space.check_usable(paths.sandboxes)
        except CapacityError:
            return False
        return membership.serving

    async def health(scope: Scope, receive: Receive, send: Send) -> None:
        statuses = {"/healthz": 200, "/readyz": 200 if is_ready() else 503}
        if scope["path"] == metrics.PATH:  # A node knows no API key.
            if metrics.is_scraper(settings, bearer(Headers(scope=scope))):
                await metrics.response(await membership.readings())(scope, receive, send)
                return
            statuses[metrics.PATH] = 401
        status = statuses.get(scope["path"], 404)
        await PlainTextResponse("ok" if status == 200 else "no", status)(scope, receive, send)

    async def leave() -> None:
        await leaving.wait()
        log.info("draining before we exit")
        await membership.drain()
        http.stop()

    http, loop = HttpServer(health, identity), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, leaving.set)
    loop.add_signal_handler(signal.SIGINT, http.stop)
    gc.freeze()
    async with background_task(membership.run()), background_task(leave()):
        systemd.notify_ready()
        await http.serve([listener])


async def _storage(settings: Settings) -> Storage:
    """A process that can't reach it still starts: most work needs none."""
    storage = Storage.open(str(settings.storage_url), os.environ)
    try:
        await storage.check()
    except HostError as error:
        log.error("storage does not work, so suspends will fail", why=error.message)
    return storage
