"""Samples of one measurement."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    name: str
    samples: Sequence[float]
    unit: str = "ms"

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        """One sample in twenty is worse. For a rate, worse is lower."""
        if len(self.samples) == 1:
            return self.samples[0]
        cuts = statistics.quantiles(self.samples, n=20, method="inclusive")
        return cuts[0] if self.unit.endswith("/s") else cuts[-1]

    def cells(self) -> tuple[str, str, str]:
        return f"{figure(self.median)} {self.unit}", figure(self.p95), str(len(self.samples))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000
