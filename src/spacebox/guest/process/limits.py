"""Holds one command to its limits, and says what it used."""

import os
import resource
import time
from collections.abc import Callable

from ..loop import Loop, Timer
from ..platform import ProcessGroup
from ..requests import Header

_LEAST_POLL_SECONDS = 0.01


class Meter:
    """`limits` is None for a command that has none. Its group is reused, so says nothing of it."""

    def __init__(
        self, loop: Loop, group: ProcessGroup, limits: Header | None, kill: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._group = group
        self._limits = limits
        self._kill = kill
        self._started = time.monotonic()
        self._output_left: int | None = limits["output_bytes"] if limits else None
        self._cpu_allowed: float | None = limits["cpu_time"] if limits else None
        self._poll: Timer | None = None
        # The first that was passed.
        self.passed: str | None = None
        if self._cpu_allowed:
            self._poll = loop.later(0, self._check_cpu)

    def admit(self, output: bytes) -> bytes:
        """As much of it as the limit leaves room for."""
        if self._output_left is None:
            return output
        if len(output) > self._output_left:
            output = output[: self._output_left]
            self._pass("output_limit")
        self._output_left -= len(output)
        return output

    def end_leftovers(self) -> None:
        """What a limited command leaves in the background would be bound by nothing."""
        if self._limits is not None:
            self._group.kill()

    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 6)

    def read(self, usage: resource.struct_rusage) -> Header:
        """When its first process has ended."""
        self._loop.cancel(self._poll)
        cpu, peak, refused = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, False
        if self._limits is not None:
            group = self._group
            cpu, peak, refused = group.cpu_seconds(), group.peak_memory(), group.hit_process_limit()
            if self._cpu_allowed and cpu >= self._cpu_allowed:
                self.passed = self.passed or "cpu_limit"
        return {
            "cpu_seconds": round(cpu, 6),
            "wall_seconds": self.seconds(),
            "peak_memory_bytes": peak,
            "hit_process_limit": refused,
        }

    def _check_cpu(self) -> None:
        assert self._cpu_allowed
        if (left := self._cpu_allowed - self._group.cpu_seconds()) <= 0:
            self._pass("cpu_limit")
        else:  # The soonest that it could be used up.
            wait = max(left / (os.cpu_count() or 1), _LEAST_POLL_SECONDS)
            self._poll = self._loop.later(wait, self._check_cpu)

    def _pass(self, limit: str) -> None:
        if self.passed is None:
            self.passed = limit
            self._kill()
