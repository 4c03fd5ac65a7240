"""Run with `make bench`. It starts a private server, and goes through the SDK and HTTP."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from bench.floor import Floor
from spacebox.model.settings import Settings
from spacebox.node.equipment import Workshop
from tests.support import Home, status

COMMAND = ["sh", "-c", "echo hi"]
GUEST_SPAWN = f"""
import subprocess, time
for _ in range(25):
    started = time.perf_counter()
    subprocess.run({COMMAND!r}, capture_output=True)
    print(time.perf_counter() - started)
"""


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def row(name, samples):
    """Prints a row and returns the median, in milliseconds."""
    median = statistics.median(samples) * 1000
    p95 = statistics.quantiles(samples, n=20)[-1] * 1000
    print(f"{name:<44}{median:9.1f} ms   p95 {p95:7.1f} ms   n={len(samples)}", flush=True)
    return median


def first_command(home, equipment, scratch):
    floor, ours, bare = Floor(equipment, Settings().default_shape, scratch), [], []
    for _ in range(21):
        started = time.perf_counter()
        with home.create() as box:
            box.run(COMMAND).check()
            ours.append(time.perf_counter() - started)
        bare.append(floor.restore_and_run(COMMAND))
    ratio = row("create + first command", ours[1:]) / row("bare VMM, same snapshot", bare[1:])
    print(f"  ratio {ratio:.2f} (target: at most 1.5)\n")


def warm_command(home):
    ours, own = [], []
    with home.create() as box:
        for _ in range(10):  # The first few of each round refill the emulator's translation cache.
            ours += [timed(lambda: box.run(COMMAND).check()) for _ in range(25)][5:]
            own += map(float, box.run(["python3", "-c", GUEST_SPAWN]).check().stdout.split()[5:])
    extra = row("warm command", ours) - row("the guest's own spawn of it", own)
    print(f"  difference {extra:.1f} ms (target: at most 10)\n")


def flat_memory(home):
    def memory(field):
        return int(status(home.process.pid)[field].split()[0]) / 1024

    block = os.urandom(2**20)
    with home.create() as box:
        for name, work in {
            "upload": lambda: box.files.write("big", (block for _ in range(1024))),
            "download": lambda: sum(map(len, box.files.stream("big"))),
            "output": lambda: sum(len(out.data) for out in box.start("head -c 1G /dev/zero")),
        }.items():
            Path(f"/proc/{home.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            before, started = memory("VmRSS"), time.perf_counter()
            assert work() == 2**30
            rate, peak = 1024 / (time.perf_counter() - started), memory("VmHWM")
            print(
                f"1 GiB {name:<9}{rate:5.0f} MiB/s   server's peak memory {peak / before:.2f}x of"
                f" its {before:.0f} MiB before",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the 1 GiB transfers")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        # The floor knows how to start only QEMU bare.
        home = Home(Path(scratch, "home"), runtime="qemu").start()
        try:
            equipment = Workshop(home.paths, Settings(runtime="qemu")).equip()
            runtime = equipment.runtime
            print(f"{runtime.name} on {runtime.accelerator}, {os.cpu_count()} host CPUs\n")
            first_command(home, equipment, Path(scratch))
            warm_command(home)
            if not quick:
                flat_memory(home)
        finally:
            home.close()


main()
