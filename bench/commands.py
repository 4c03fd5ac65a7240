"""Creating a sandbox, running commands and moving bytes, through the SDK and HTTP."""

import os
import time

from bench.floor import Floor
from bench.report import gibibyte, row, timed, verdict
from spacebox.model.settings import Settings
from spacebox.node.equipment import Workshop
from tests.support import Home

COMMAND = ["sh", "-c", "echo hi"]
GUEST_SPAWN = f"""
import subprocess, time
for _ in range(25):
    started = time.perf_counter()
    subprocess.run({COMMAND!r}, capture_output=True)
    print(time.perf_counter() - started)
"""


def first_command(home, equipment, scratch):
    floor, ours, bare = Floor(equipment, Settings().default_shape, scratch), [], []
    for _ in range(21):
        started = time.perf_counter()
        with home.create() as box:
            box.run(COMMAND).check()
            ours.append(time.perf_counter() - started)
        bare.append(floor.restore_and_run(COMMAND))
    ratio = row("create + first command", ours[1:]) / row("bare VMM, same snapshot", bare[1:])
    verdict(ratio, "at most 1.5")


def warm_command(home):
    ours, own = [], []
    with home.create() as box:
        for _ in range(10):  # The first few of each round refill the emulator's translation cache.
            ours += [timed(lambda: box.run(COMMAND).check()) for _ in range(25)][5:]
            own += map(float, box.run(["python3", "-c", GUEST_SPAWN]).check().stdout.split()[5:])
    extra = row("warm command", ours) - row("the guest's own spawn of it", own)
    print(f"  difference {extra:.1f} ms (target: at most 10)\n")


def flat_memory(home):
    block = os.urandom(2**20)
    with home.create() as box:
        for name, work in {
            "upload": lambda: box.files.write("big", (block for _ in range(1024))),
            "download": lambda: sum(map(len, box.files.stream("big"))),
            "output": lambda: sum(len(out.data) for out in box.start("head -c 1G /dev/zero")),
        }.items():
            gibibyte(name, home.process.pid, work)


def run(scratch, quick):
    # The floor knows how to start only QEMU bare.
    home = Home(scratch / "commands", runtime="qemu").start()
    try:
        equipment = Workshop(home.paths, Settings(runtime="qemu")).equip()
        runtime = equipment.runtime
        print(f"{runtime.name} on {runtime.accelerator}, {os.cpu_count()} host CPUs\n")
        first_command(home, equipment, scratch)
        warm_command(home)
        if not quick:
            flat_memory(home)
    finally:
        home.close()
