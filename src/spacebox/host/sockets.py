"""Unix socket helpers: paths of any length, untrusted directories and descriptor passing."""

import array
import asyncio
import os
import socket
import stat
from pathlib import Path


def listen(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    directory = os.open(path.parent, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{directory}/{path.name}")
        listener.listen()
    except BaseException:
        listener.close()
        raise
    finally:
        os.close(directory)
    return listener


async def connect(path: Path) -> socket.socket:
    """Connect to the socket at `path`, without following a symlink there."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise ConnectionRefusedError(f"{path.name} is not a socket")
        await asyncio.get_running_loop().sock_connect(connection, f"/proc/self/fd/{fd}")
    except BaseException:
        connection.close()
        raise
    finally:
        os.close(fd)
    return connection


def receive_with_fds(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Like `socket.recv_fds`, but the descriptors are close-on-exec."""
    fds = array.array("i")
    ancillary_size = socket.CMSG_SPACE(8 * fds.itemsize)
    data, ancillary, _, _ = connection.recvmsg(size, ancillary_size, socket.MSG_CMSG_CLOEXEC)
    for _, kind, content in ancillary:
        if kind == socket.SCM_RIGHTS:
            fds.frombytes(content)
    return data, list(fds)
