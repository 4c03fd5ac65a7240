"""Lends a jail our files one at a time, so that it needs no mount of them, nor a right to them."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_MAX_NAME_BYTES = 256


async def lend(borrower: socket.socket, offered: Mapping[str, Path]) -> None:
    """Until the borrower has gone."""
    loop = asyncio.get_running_loop()
    borrower.setblocking(False)
    with suppress(ConnectionError, BlockingIOError):
        while name := await loop.sock_recv(borrower, _MAX_NAME_BYTES):
            if path := offered.get(name.decode(errors="replace")):
                with path.open("rb") as file:
                    socket.send_fds(borrower, [b"+"], [file.fileno()])
            else:
                borrower.send(b"-")
