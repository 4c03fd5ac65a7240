"""Copies bytes between a guest and a server, once nothing more is to be decided."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from spacebox.gateway.transport.streams import Stream


async def splice(
    guest: Stream, server: Stream, inbound: Callable[[bytes], bytes] = lambda data: data
) -> None:
    """Copy both ways until both have ended. Raises OSError if either breaks."""

    async def copy(source: Stream, sink: Stream, change: Callable[[bytes], bytes]) -> None:
        while data := await source.read():
            sink.write(change(data))
            await sink.tcp.drain()
        sink.write_eof()

    async def outward() -> None:
        # A server that has stopped reading may still be sending.
        with suppress(OSError):
            await copy(guest, server, lambda data: data)

    sending = asyncio.create_task(outward())
    try:
        await copy(server, guest, inbound)
        await sending
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    await server.tcp.finish()
