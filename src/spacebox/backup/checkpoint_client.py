"""Gets a backup a checkpoint of a sandbox that has a VM, whether or not a server runs."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spacebox.backup import checkpoint_server
from spacebox.backup.folders import NotCopiedError
from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files, sockets
from spacebox.node.storage.snapshots import Snapshots

_LOCK = "backup.lock"


@contextmanager
def taken(paths: Paths, settings: Settings, sandbox_id: str) -> Iterator[Path]:
    """Yields the checkpoint's folder, which is deleted afterwards. Raises NotCopiedError."""
    with ExitStack() as stack:
        # Backups take turns, so the home never needs room for more than one checkpoint.
        stack.enter_context(files.locked(paths.home / _LOCK))
        if local.find(paths):
            connection = stack.enter_context(_connect_to_server(paths))
        else:
            connection = stack.enter_context(_start_checkpointer(paths, settings))
        line = b""
        with suppress(ConnectionError), connection.makefile("rb") as replies:
            connection.sendall(f"{sandbox_id}\n".encode())
            line = replies.readline()
        if not line.endswith(b"\n"):
            raise _failure("the process that was taking it ended")
        reply = checkpoint_server.Reply.model_validate_json(line)
        if reply.snapshot_id is None:
            raise _failure(str(reply.error))
        folder = Snapshots.folder_in(paths.snapshots, reply.snapshot_id)
        stack.callback(files.remove_tree, folder)  # The other end may have been killed.
        yield folder


def _connect_to_server(paths: Paths) -> socket.socket:
    try:
        connection = asyncio.run(sockets.connect(paths.home / checkpoint_server.SOCKET))
    except OSError:
        raise _failure("the server is stopping, or is of an earlier release; restart it") from None
    connection.setblocking(True)
    return connection


@contextmanager
def _start_checkpointer(paths: Paths, settings: Settings) -> Iterator[socket.socket]:
    """Start it in its own session, so that it resumes the VM even if the backup is killed."""
    ours, theirs = socket.socketpair()
    arguments = [str(paths.home), str(paths.cache), str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", checkpoint_server.__name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd="/",
            start_new_session=True,
        )
    with process, ours:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(settings.model_dump_json().encode())
        yield ours


def _failure(why: str) -> NotCopiedError:
    return NotCopiedError(f"was running or paused, and its checkpoint failed: {why}")
