"""Wires a server together: the store, a node, control and the API, in one process."""

import asyncio
import fcntl
import gc
import json
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict

import structlog
import uvicorn
import uvloop

from spacebox.api.native.app import create_app
from spacebox.api.native.edge import MAX_BODY_BYTES
from spacebox.cli import preparation
from spacebox.client.local import LocalServer
from spacebox.control.keys import DEFAULT_ORGANIZATION
from spacebox.control.services import Services, open_services
from spacebox.host import files
from spacebox.model.errors import HostError, UnauthorizedError
from spacebox.model.paths import Paths
from spacebox.model.settings import Settings
from spacebox.model.tasks import alongside
from spacebox.node.equipment import Equipment, Workshop
from spacebox.node.local import LocalNode
from spacebox.store.database import Database

log = structlog.get_logger()

# A client that takes no byte for this long is cut off, whether it stalled or vanished.
_DEAD_CLIENT_SECONDS = 300


def serve(paths: Paths, settings: Settings, *, on_demand: bool) -> None:
    _configure_process()
    with _listen(settings) as listener:
        workshop = Workshop(paths, settings, lambda asset, step: log.info(f"{asset}: {step}"))
        equipment = preparation.equip(workshop)
        if equipment.runtime.accelerator != "kvm" and not (
            settings.listens_on_loopback or settings.allow_emulation
        ):
            raise HostError(
                f"{preparation.emulation_notice(equipment)} To serve other machines all the same, "
                "set SPACEBOX_ALLOW_EMULATION=true."
            )
        workshop.drop_old_images(equipment.assets)
        with Database.open(paths.database) as database:
            uvloop.run(_serve(paths, settings, equipment, database, listener, on_demand))


def stop_all(paths: Paths, settings: Settings) -> None:
    async def stop(equipment: Equipment, database: Database) -> None:
        async with _services(paths, settings, equipment, database) as services:
            await services.stop_all()

    _configure_process()
    with Database.open(paths.database) as database:
        asyncio.run(stop(Workshop(paths, settings).equip(), database))


@asynccontextmanager
async def _services(
    paths: Paths, settings: Settings, equipment: Equipment, database: Database
) -> AsyncIterator[Services]:
    async with (
        LocalNode.open(paths.sandboxes, equipment, settings) as node,
        open_services(database, node, settings) as services,
    ):
        yield services


async def _serve(
    paths: Paths,
    settings: Settings,
    equipment: Equipment,
    database: Database,
    listener: socket.socket,
    on_demand: bool,
) -> None:
    async with _services(paths, settings, equipment, database) as services:
        await _ensure_first_key(paths, services)
        http = _Http(services)
        pinned = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, pinned.set)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, http.stop)
        if not on_demand:
            pinned.set()
        notices = preparation.notices(equipment)
        for notice in notices:
            log.warning(notice)
        us = LocalServer(_url(listener), os.getpid(), on_demand, notices)
        gc.freeze()  # A full collection of all that we have imported would stall requests.
        async with alongside(_exit_when_idle(http, services, settings.idle_exit_seconds, pinned)):
            with _published(paths, us):
                log.info("listening", url=us.url, runtime=equipment.runtime.name)
                await http.serve([listener])


class _Http(uvicorn.Server):
    def __init__(self, services: Services) -> None:
        config = uvicorn.Config(
            create_app(services),
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=MAX_BODY_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A pong can wait behind input that the command has yet to read.
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,  # Streams never end by themselves; clients resume them.
        )
        config.load()
        super().__init__(config)

    def stop(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again, before the node has let go of its VMs.


async def _exit_when_idle(
    http: _Http, services: Services, seconds: float, pinned: asyncio.Event
) -> None:
    requests, busy_at = -1, 0.0
    while not pinned.is_set():
        state = http.server_state
        if state.tasks or state.total_requests != requests or await services.has_work():
            requests, busy_at = state.total_requests, time.monotonic()
        elif time.monotonic() - busy_at >= seconds:
            log.info("exiting, since nothing has needed this server for a while")
            http.stop()
            return
        await asyncio.sleep(min(5, seconds / 4))


async def _ensure_first_key(paths: Paths, services: Services) -> None:
    """The home's own key, for local clients. Replaced if it was revoked or its file is gone."""
    try:
        await services.keys.authenticate(paths.api_key.read_text().strip())
    except (FileNotFoundError, UnauthorizedError):
        _, secret = await services.keys.create(DEFAULT_ORGANIZATION, "local")
        files.write_atomic(paths.api_key, f"{secret}\n".encode())


@contextmanager
def _published(paths: Paths, us: LocalServer) -> Iterator[None]:
    files.write_atomic(paths.server_address, json.dumps(asdict(us)).encode(), durable=False)
    with paths.server_address.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            paths.server_address.unlink(missing_ok=True)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.address[0] else socket.AF_INET
    try:
        listener = socket.create_server(settings.address, family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise HostError(f"can't listen on {settings.listen}: {cause}; try --listen") from error
    # Connections inherit these. With little unsent data queued, we see a slow reader's progress.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 * 1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_CLIENT_SECONDS * 1000)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _configure_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # uvicorn reports each stream that we cut on purpose; the edge logs what really fails.
    logging.getLogger("uvicorn").setLevel(logging.CRITICAL)
    renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
    )
    stamp = structlog.processors.TimeStamper(fmt="iso")
    structlog.configure(
        processors=[structlog.processors.add_log_level, stamp, renderer],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
