"""The one table that every part adds its rows to."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from spacebox.cli.bench.measurements import Series, figure
from tests.support.home import lines, status

HEADER = ("Work", "Median", "p95", "n", "Beside", "Median", "p95", "n", "Result", "Target")
rows = []


@dataclass(frozen=True)
class Target:
    text: str
    # From our median and theirs: what to show, and whether it will do.
    judge: object


def at_most(ratio):
    return Target(
        f"≤ {ratio:g}x", lambda ours, theirs: (_times(ours, theirs), ours <= ratio * theirs)
    )


def at_least(ratio):
    return Target(
        f"≥ {ratio:g}x", lambda ours, theirs: (_times(ours, theirs), ours >= ratio * theirs)
    )


def adds_at_most(ms):
    return Target(
        f"≤ +{ms} ms", lambda ours, theirs: (f"{ours - theirs:+.1f} ms", ours - theirs <= ms)
    )


NO_TARGET = Target("", lambda ours, theirs: (_times(ours, theirs), True))


def _times(ours, theirs):
    return f"{ours / theirs:.3g}x" if ours >= theirs else f"{ours / theirs:.2g}x"


def compare(work, ours, beside, theirs, target=NO_TARGET, unit="ms"):
    ours, theirs = Series(work, ours, unit), Series(beside, theirs, unit)
    result, met = target.judge(ours.median, theirs.median)
    _add(work, *ours.cells(), beside, *theirs.cells(), result, target.text, met=met)


def alone(work, result, target, *, met):
    _add(work, *[""] * 7, result, target, met=met)


def _add(*cells, met):
    rows.append((*cells[:-1], cells[-1] if met else f"{cells[-1]}, **not met**"))
    print(" | ".join(rows[-1]), file=sys.stderr, flush=True)


def print_table(runtime):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = int(lines(Path("/proc/meminfo"))[0].split()[1]) / 2**20
    cpus = f"{os.cpu_count()} CPUs ({model[1] if model else platform.machine()})"
    print(f"\n{cpus}, {figure(memory)} GiB; {runtime.name} on {runtime.accelerator}\n")
    for cells in (HEADER, ["---"] * len(HEADER), *rows):
        print(f"| {' | '.join(cells)} |")


def pss_mib(pid):
    rollup = lines(Path(f"/proc/{pid}/smaps_rollup"))
    return next(int(each.split()[1]) for each in rollup if each.startswith("Pss:")) / 1024


def gibibyte(name, pid, work):
    """`work` moves 1 GiB through that process."""

    def memory(field):
        return int(status(pid)[field].split()[0]) / 1024

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    assert work() == 2**30
    peak = [memory("VmHWM")]
    compare(f"Peak memory, 1 GiB {name}", peak, "Before", [before], at_most(1.5), "MiB")
