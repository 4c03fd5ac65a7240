"""Holds a command's stream to its deadline and its output limit, whatever the guest says.

An honest agent ends the command first. This is for one that root has stopped or taken over.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from spacebox.model.errors import SpaceboxError
from spacebox.model.node import Processes
from spacebox.model.sandbox.commands import Chunk, Command, Exit, Output
from spacebox.util.tasks import first_completed

GRACE_SECONDS = 5
# For the rest of its output, once the guest has said that it ended.
DRAIN_SECONDS = 60
TICK_SECONDS = 0.25
_SIGKILL = 9


class LimitExceededError(Exception):
    def __init__(self, *, output: bool) -> None:
        self.exit = Exit(
            128 + _SIGKILL,
            "signaled" if output else "timed_out",
            _SIGKILL,
            out_of_memory=False,
            ended_at=time.time(),
            limit="output_limit" if output else None,
        )


class LimitEnforcer:
    """The node counts how long the command's VM has run, so a new stream starts no new count.

    Past the deadline the guest is asked, since it may be we who were held up.
    """

    def __init__(
        self, process_id: str, command: Command, reach: Callable[[], Awaitable[Processes]]
    ) -> None:
        self._process_id = process_id
        self._timeout = command.timeout
        self._reach = reach
        self._verdict: asyncio.Task[NoReturn] | None = None
        self._waiting_for_guest = False
        self._output_left = command.limits.output_bytes if command.limits else None

    async def in_time(self, asking: Coroutine[Any, Any, Output]) -> Output:
        if not self._timeout:
            return await asking
        self._verdict = self._verdict or asyncio.create_task(self._watch(self._timeout))
        self._waiting_for_guest = True
        try:
            return await first_completed(_outcome(self._verdict), asking)
        finally:
            self._waiting_for_guest = False

    def close(self) -> None:
        if self._verdict and not self._verdict.cancel():
            self._verdict.exception()  # Or asyncio would log one that came too late.

    def admit(self, chunk: Chunk) -> Chunk:
        """Return as much of `output` as the limit allows. Call `check_output` once that is sent."""
        if (left := self._output_left) is None:
            return chunk
        self._output_left = left - len(chunk.data)
        return replace(chunk, data=chunk.data[:left])

    def check_output(self) -> None:
        if self._output_left is not None and self._output_left < 0:
            raise LimitExceededError(output=True)

    async def _watch(self, timeout: float) -> NoReturn:
        await asyncio.sleep(TICK_SECONDS)  # Most streams have ended by then.
        while (left := timeout - await self._seconds_run()) > 0:
            await asyncio.sleep(max(left, TICK_SECONDS))
        await first_completed(
            self._ask_until_ended(timeout), self._allow(GRACE_SECONDS, lambda: True)
        )
        await self._allow(DRAIN_SECONDS, lambda: self._waiting_for_guest)

    async def _ask_until_ended(self, timeout: float) -> None:
        while True:
            overdue = await self._seconds_run() >= timeout + GRACE_SECONDS
            with suppress(SpaceboxError):  # The stream deals with it.
                if (await (await self._reach()).status(self._process_id)).exit:
                    return
                if overdue:
                    raise LimitExceededError(output=False)
            await asyncio.sleep(TICK_SECONDS)

    async def _allow(self, seconds: float, counts: Callable[[], bool]) -> NoReturn:
        """Counts in ticks, so that a stall of the server or the node costs the guest only one."""
        last = await self._seconds_run()
        while seconds > 0:
            await asyncio.sleep(TICK_SECONDS)
            before, last = last, await self._seconds_run()
            if counts():
                seconds -= min(max(last - before, 0), 2 * TICK_SECONDS)
        raise LimitExceededError(output=False)

    async def _seconds_run(self) -> float:
        """Waits while the sandbox sleeps, or its node is out of reach."""
        while True:
            with suppress(SpaceboxError):
                return await (await self._reach()).seconds_run(self._process_id)
            await asyncio.sleep(4 * TICK_SECONDS)


async def _outcome(verdict: asyncio.Task[NoReturn]) -> NoReturn:
    await asyncio.shield(verdict)
