"""Measuring and printing."""

import statistics
import time
from pathlib import Path

from tests.support import status


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def row(name, samples):
    """Prints a row of times, and returns their median in milliseconds."""
    median = statistics.median(samples) * 1000
    p95 = statistics.quantiles(samples, n=20, method="inclusive")[-1] * 1000
    print(f"{name:<44}{median:9.1f} ms   p95 {p95:7.1f} ms   n={len(samples)}", flush=True)
    return median


def rate(name, samples, unit):
    median = statistics.median(samples)
    spread = f"{min(samples):.0f} to {max(samples):.0f}"
    print(f"{name:<44}{median:9.1f} {unit}   ({spread})   n={len(samples)}", flush=True)
    return median


def verdict(ratio, target):
    print(f"  ratio {ratio:.2f} (target: {target})\n", flush=True)


def gibibyte(name, pid, work):
    """`work` moves 1 GiB through that process."""

    def memory(field):
        return int(status(pid)[field].split()[0]) / 1024

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before, started = memory("VmRSS"), time.perf_counter()
    assert work() == 2**30
    speed, peak = 1024 / (time.perf_counter() - started), memory("VmHWM")
    growth = f"peak memory {peak / before:.2f}x of its {before:.0f} MiB before"
    print(f"{'1 GiB ' + name:<44}{speed:9.1f} MiB/s   {growth}", flush=True)
