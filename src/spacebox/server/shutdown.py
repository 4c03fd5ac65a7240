"""Stops a home's server and its sandboxes, and locks the home so that no other starts."""

import asyncio
import fcntl
import signal
from contextlib import suppress
from typing import BinaryIO

from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host.disk import space, spare
from spacebox.host.processes import ProcessId
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import MIB
from spacebox.util.tasks import with_timeout
from spacebox.util.terminal import say

_EXIT_SECONDS = 30


def claim_home(paths: Paths) -> BinaryIO:
    """The home is ours until the returned file is closed, or we die."""
    lock = paths.server_lock.open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise HostError(f"another server is using {paths.home}") from None
    return lock


def displace_on_demand_server(paths: Paths) -> None:
    """Stop a server that a client started, so that an operator's can take its place."""
    if running := local.find_when_stable(paths):
        if not running.on_demand:
            raise HostError(f"this home's server already runs at {running.url} (pid {running.pid})")
        stop_server(running)


def stop_server(server: local.LocalServer) -> None:
    async def stop(process: ProcessId) -> None:
        process.send(signal.SIGTERM)
        with suppress(TimeoutError):
            await with_timeout(process.wait(), _EXIT_SECONDS)
        process.send(signal.SIGKILL)
        await process.wait()

    with suppress(FileNotFoundError, ProcessLookupError):
        asyncio.run(stop(ProcessId.of(server.pid)))


def end_frozen_vms(paths: Paths, *, force: bool) -> None:
    """Destroy a cluster node's VMs. Without its lease they may not run, even to be suspended."""
    from spacebox.runtime import drivers

    instances = drivers.find_all(paths.sandboxes)
    if instances and not force:
        raise HostError(
            f"this node has {len(instances)} VMs. Start it and drain it, or end them with --force"
        )
    for instance in instances:
        asyncio.run(instance.destroy())
    (paths.home / "lease").unlink(missing_ok=True)


def stop_vms(paths: Paths, settings: Settings, *, force: bool) -> None:
    """Adopt what the server left, as its successor would, and suspend it. The home must be ours."""
    from spacebox.node import work_directories
    from spacebox.node.host_assets import AssetBuilder
    from spacebox.node.network import gateway_process
    from spacebox.node.sandbox import pools, recovery

    spare.allocate_in(paths.home)
    asyncio.run(AssetBuilder(paths, settings).scratch.sweep())
    asyncio.run(pools.sweep(paths.pool))
    asyncio.run(work_directories.sweep(paths.builds))
    margin = settings.min_free_disk_mib * MIB
    # With `force` a refused suspend costs the memory, and no guest is left to need the margin.
    with space.keeping_free([paths.sandboxes], space.critical_level(margin) if force else margin):
        problems = asyncio.run(recovery.suspend_all(paths.sandboxes, settings, force=force))
    for problem in problems:
        say(problem)
    if problems and not force:
        raise HostError(
            "such a VM still runs; `spacebox down --force` stops it, and keeps its disk"
        )
    asyncio.run(gateway_process.stop(paths.gateway))
