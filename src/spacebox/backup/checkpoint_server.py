"""Takes checkpoints for a backup: in the server, or as a process of its own if no server runs.

A backup sends a sandbox's id and gets one `Reply`, each as a line. The checkpoint is deleted when
the connection closes, so a backup that is killed leaves none. It has no row in the database, so no
tenant sees it, and it counts towards no quota or limit.
"""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import structlog
from pydantic import BaseModel

from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.control.operations.executor import OperationExecutor
from spacebox.host import files, sockets
from spacebox.host.disk import space
from spacebox.model.errors import HostError, NotFoundError, SpaceboxError
from spacebox.model.ids import check_id, new_id
from spacebox.model.node import Node
from spacebox.model.sandbox.spec import MIB
from spacebox.node.network.manager import Network
from spacebox.node.sandbox.hosted import HostedSandbox, NodeContext
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshots import FOR_BACKUP, Snapshots
from spacebox.node.volumes.store import Prepared
from spacebox.util.redaction import loggable
from spacebox.util.tasks import background_task

log = structlog.get_logger()

# In the home, while its server runs.
SOCKET = "backup.sock"
_RETRY_SECONDS = 1


class Reply(BaseModel, frozen=True):
    snapshot_id: str | None = None
    error: str | None = None


@asynccontextmanager
async def serving(paths: Paths, node: Node, executor: OperationExecutor) -> AsyncIterator[None]:
    """Answer backups for as long as the body runs."""

    async def take(sandbox_id: str, snapshot_id: str) -> None:
        async with executor.lock(sandbox_id):
            await node.snapshot(sandbox_id, snapshot_id, shared=False, memory=True, volumes=())

    async def accept(listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("could not accept a backup's connection", why=loggable(error))
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    tasks.create_task(_answer(connection, take, node.delete_snapshot))

    with sockets.listen(path := paths.home / SOCKET) as listener:
        try:
            path.chmod(0o600)
            listener.setblocking(False)
            async with background_task(accept(listener)):
                yield
        finally:
            path.unlink(missing_ok=True)


async def _answer(
    connection: socket.socket,
    take: Callable[[str, str], Awaitable[None]],
    delete: Callable[[str], Awaitable[None]],
) -> None:
    snapshot_id = new_id(FOR_BACKUP)
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    with closing(writer):
        try:
            sandbox_id = (await reader.readline()).decode().strip()
            await take(check_id("sbx", sandbox_id, "sandbox_id"), snapshot_id)
            reply = Reply(snapshot_id=snapshot_id)
        except Exception as error:  # A backup's failure must not end the server.
            log.warning("could not take a checkpoint for a backup", why=loggable(error))
            reply = Reply(error=str(error) or type(error).__name__)
        try:
            with suppress(OSError):
                writer.write(f"{reply.model_dump_json()}\n".encode())
                await reader.read(1)  # Until the backup closes its end.
        finally:
            with suppress(OSError):  # The next server removes what is left.
                await delete(snapshot_id)


async def _take_without_server(
    paths: Paths, settings: Settings, sandbox_id: str, snapshot_id: str
) -> None:
    """A server that starts meanwhile waits for this."""
    with local.start_lock(paths):
        if local.find_when_stable(paths):
            raise HostError("a server has just started")
        with files.locked(paths.server_lock):
            if (record := Record.read(directory := paths.sandboxes / sandbox_id)) is None:
                raise NotFoundError("this host has no disk for the sandbox", resource="sandbox")
            snapshots = Snapshots(paths.snapshots)
            with space.keeping_free([directory, paths.snapshots], settings.min_free_disk_mib * MIB):
                async with _adopted(directory, record, settings) as sandbox:
                    await snapshots.take(
                        sandbox, snapshot_id, Prepared(), shared=False, memory=True
                    )


@asynccontextmanager
async def _adopted(
    directory: Path, record: Record, settings: Settings
) -> AsyncIterator[HostedSandbox]:
    problem = None
    async with asyncio.TaskGroup() as tasks:
        context = NodeContext(settings, tasks, asyncio.Queue(), Network(None, None))
        sandbox = HostedSandbox(directory, record, context)
        try:
            await sandbox.adopt()
            yield sandbox
        except (SpaceboxError, OSError) as error:  # The group would wrap it.
            problem = error
        finally:
            await sandbox.wait_until_thawed()
            await sandbox.detach(HostError("the backup is done with it"))
    if problem:
        raise problem


def _main() -> None:
    """Arguments: the home, the cache and the connection's descriptor. Settings come on stdin."""
    paths = Paths(Path(sys.argv[1]), Path(sys.argv[2]))
    settings = Settings.model_validate_json(sys.stdin.read())

    async def delete(snapshot_id: str) -> None:
        files.remove_tree(Snapshots.folder_in(paths.snapshots, snapshot_id))

    take = partial(_take_without_server, paths, settings)
    asyncio.run(_answer(socket.socket(fileno=int(sys.argv[3])), take, delete))


if __name__ == "__main__":
    _main()
