"""Follows the end of a command's output, without waking its sandbox or resetting its idle timer."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from spacebox.control.sessions import Handle, Sessions
from spacebox.model.node import PASSIVE_READER, Processes
from spacebox.model.sandbox.commands import Chunk, Exit, Output
from spacebox.model.sandbox.spec import MIB

_MOST_BEHIND_BYTES = MIB // 2
_BYTES_PER_SECOND = MIB
# An event costs both ends about as much as this many bytes of output do.
_CHUNK_COST_BYTES = 256


@dataclass(frozen=True)
class Gap:
    """Output was passed over here."""


async def follow_tail(
    processes: Processes, sessions: Sessions, handle: Handle, after: int
) -> AsyncGenerator[Chunk | Gap | Exit, None]:
    process_id, reader = handle.session.id, PASSIVE_READER + secrets.token_hex(8)
    cursor = shown = after
    with sessions.count_stream(handle.sandbox.id):
        while True:
            output = await handle.unless_revoked(processes.output(process_id, reader, cursor))
            for chunk in output.chunks:
                if chunk.seq != shown + 1:
                    yield Gap()
                shown = chunk.seq
                yield chunk
            if output.exit and output.next_seq > output.last_seq:
                if shown < output.last_seq:
                    yield Gap()
                yield output.exit
                return
            cost = sum(len(chunk.data) + _CHUNK_COST_BYTES for chunk in output.chunks)
            cursor = _next_cursor(output, cost)
            await asyncio.sleep(cost / _BYTES_PER_SECOND)


def _next_cursor(output: Output, cost: int) -> int:
    """Estimate where the tail starts, assuming that later chunks are as large as these."""
    read = output.next_seq - 1
    if not cost:
        return read
    return max(read, output.last_seq - max(1, _MOST_BEHIND_BYTES * len(output.chunks) // cost))
