"""Enforces one command's limits, and measures what it used."""

import os
import resource
import time
from collections.abc import Callable

from ..loop import Loop, Timer
from ..platform import ProcessGroup
from ..requests import Header

_MIN_POLL_SECONDS = 0.01


class Limiter:
    """A command without `limits` has a reused group, so it is measured by rusage instead."""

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
        # The first limit that the command exceeded.
        self.exceeded: str | None = None
        if self._cpu_allowed:
            self._poll = loop.call_later(0, self._check_cpu)

    def admit(self, output: bytes) -> bytes:
        """Return the part of `output` that fits in the output limit."""
        if self._output_left is None:
            return output
        if len(output) > self._output_left:
            output = output[: self._output_left]
            self._exceed("output_limit")
        self._output_left -= len(output)
        return output

    def kill_background(self) -> None:
        """Kill what a limited command left running, since nothing would limit it any more."""
        if self._limits is not None:
            self._group.kill()

    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 6)

    def final_usage(self, usage: resource.struct_rusage) -> Header:
        """Return what the command used. Call it when its first process has ended."""
        self._loop.cancel(self._poll)
        cpu, peak, hit_limit = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, False
        if self._limits is not None:
            cpu, peak = self._group.cpu_seconds(), self._group.peak_memory()
            hit_limit = self._group.hit_process_limit()
            if self._cpu_allowed and cpu >= self._cpu_allowed:
                self.exceeded = self.exceeded or "cpu_limit"
        return {
            "cpu_seconds": round(cpu, 6),
            "wall_seconds": self.seconds(),
            "peak_memory_bytes": peak,
            "hit_process_limit": hit_limit,
        }

    def _check_cpu(self) -> None:
        assert self._cpu_allowed
        if (left := self._cpu_allowed - self._group.cpu_seconds()) <= 0:
            self._exceed("cpu_limit")
        else:  # Check again at the earliest time that the rest could be used up.
            wait = max(left / (os.cpu_count() or 1), _MIN_POLL_SECONDS)
            self._poll = self._loop.call_later(wait, self._check_cpu)

    def _exceed(self, limit: str) -> None:
        if self.exceeded is None:
            self.exceeded = limit
            self._kill()
