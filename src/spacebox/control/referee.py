"""Holds a command's stream to its deadline and its output limit, whatever the guest says.

An honest agent ends the command first. This is for one that root has stopped or taken over.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from spacebox.model.lifecycle import State
from spacebox.model.records import Sandbox
from spacebox.model.tasks import first
from spacebox.model.values import Chunk, Command, Exit, Output

GRACE_SECONDS = 5
# For the rest of its output, once the guest has said that it ended.
DRAIN_SECONDS = 60
_SIGKILL = 9


class OverruledError(Exception):
    def __init__(self, *, output: bool) -> None:
        self.exit = Exit(
            128 + _SIGKILL,
            "signaled" if output else "timed_out",
            _SIGKILL,
            out_of_memory=False,
            ended_at=time.time(),
            limit="output_limit" if output else None,
        )


class Referee:
    """Only time spent waiting for a running guest counts, so no slow reader or pause does."""

    def __init__(self, command: Command, read_sandbox: Callable[[], Awaitable[Sandbox]]) -> None:
        self._read_sandbox = read_sandbox
        self._allowed = command.timeout + GRACE_SECONDS if command.timeout else None
        self._used = 0.0
        self._since = time.time()
        self._draining = False
        self._output_left = command.limits.output_bytes if command.limits else None

    async def in_time(self, asking: Coroutine[Any, Any, Output]) -> Output:
        if self._allowed is None:
            return await asking
        output = await first(self._run_down(self._allowed), asking)
        if output.exit and not self._draining:
            self._draining, self._allowed = True, self._allowed + DRAIN_SECONDS
        if self._used >= self._allowed:  # A guest that answers quickly wins every race.
            await self._check_time()
        return output

    def admit(self, chunk: Chunk) -> Chunk:
        """As much of it as the limit leaves room for. Call `check_output` once that is sent."""
        if (left := self._output_left) is None:
            return chunk
        self._output_left = left - len(chunk.data)
        return replace(chunk, data=chunk.data[:left])

    def check_output(self) -> None:
        if self._output_left is not None and self._output_left < 0:
            raise OverruledError(output=True)

    async def _run_down(self, allowed: float) -> Output:
        while True:
            started = time.monotonic()
            try:
                await asyncio.sleep(allowed - self._used)
            finally:
                self._used += time.monotonic() - started
            await self._check_time()

    async def _check_time(self) -> None:
        sandbox = await self._read_sandbox()
        if sandbox.state is State.RUNNING and sandbox.updated_at <= self._since:
            raise OverruledError(output=False)
        self._used, self._since = 0, time.time()  # The guest's clock stood still for a while.
