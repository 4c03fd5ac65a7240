"""Many sandboxes: alive at once, passing through, and asleep."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from bench.commands import first_command, in_turns
from bench.floor import Floor
from bench.report import alone, at_least, at_most, compare
from spacebox import AsyncSandbox, Sandbox
from spacebox.cli.bench.measurements import COMMAND, echo, milliseconds
from tests.support.home import Home, cpu_ticks

FITS = 20
IDLE_SECONDS = 30
BATCHES = 4


def at_once(home, count, job, **options):
    """Each job gets a new sandbox. Returns the outcomes of those that failed, or were wrong."""

    async def one(number):
        box = await AsyncSandbox.create(url=home.url, token=home.token, **options)
        return await job(box, number)

    async def gather():
        return await asyncio.gather(*map(one, range(count)), return_exceptions=True)

    results = asyncio.run(gather())
    return [each for each in results if isinstance(each, BaseException) or not each]


async def greet(box, number):
    return (await box.run(["sh", "-c", f"echo {number}"])).stdout == f"{number}\n"


def warm_commands(box):
    return [milliseconds(partial(echo, box)) for _ in range(60)][10:]


def failures(outcomes, work, result):
    for each in outcomes[:3]:
        print(repr(each), file=sys.stderr)
    alone(work, f"{len(outcomes)} {result}", "0", met=not outcomes)


def burst(home, count):
    box = home.create()
    by_itself = warm_commands(box)
    # Creates that may wait take turns in the SDK. These all reach the server at once.
    failed = at_once(home, count - 1, greet, wait_for_capacity=0)
    failures(failed, f"{count} created in a burst", "failed")
    before = cpu_ticks(home.process.pid)
    time.sleep(IDLE_SECONDS)
    share = 100 * (cpu_ticks(home.process.pid) - before) / os.sysconf("SC_CLK_TCK") / IDLE_SECONDS
    alone("The server's CPU while they idle", f"{share:.1f}% of a core", "< 2%", met=share < 2)
    in_a_crowd = warm_commands(box)
    for info in home.sandboxes():
        if info.id != box.id:
            home.connect(info.id).delete()
    by_itself += warm_commands(box)
    compare(f"A warm command among {count}", in_a_crowd, "Alone", by_itself, at_most(1.5))
    box.delete()


def jobs(home, floor, count):
    async def job(box, number):
        async with box:
            return await greet(box, number)

    failed, ours, bare, size = [], [], [], count // BATCHES
    for _ in range(BATCHES):
        ours.append(1000 * size / milliseconds(lambda: failed.extend(at_once(home, size, job))))
        with ThreadPoolExecutor(FITS) as threads:  # It has no queue to fill, so a few will do.
            runs = [COMMAND] * 2 * FITS
            taken = milliseconds(lambda runs=runs: list(threads.map(floor.restore_and_run, runs)))
        bare.append(1000 * len(runs) / taken)
    failures(failed, f"{count:,} jobs on a host that fits {FITS}", "failed or wrong")
    compare("Their rate", ours, "The bare VMM", bare, at_least(0.8), "jobs/s")


def put_to_sleep(home, count):
    async def suspend(box, _):
        await box.suspend()
        return True

    assert not at_once(home, count, suspend)


def sleepers(homes):
    def start(home):
        home.process.terminate()
        home.process.wait()
        return milliseconds(home.start)

    def first_page(home):
        with home.http() as api:
            api.get("/healthz")
            return milliseconds(lambda: api.get("/v1/sandboxes").raise_for_status())

    few, many = (len(Sandbox.list(url=home.url, token=home.token)) for home in homes)
    works = {"Start the server": (start, 5), "List a page": (first_page, 20)}
    for name, (work, rounds) in (works | {"Create and run": (first_command, 10)}).items():
        small, large = in_turns(rounds, *(partial(work, home) for home in homes))
        compare(f"{name}, {many:,} suspended", large, f"{few} suspended", small, at_most(1.5))


def run(scratch, quick):
    scale = 10 if quick else 1
    # Idle guests touch little of what they are promised.
    with closing(Home(scratch / "burst", memory_overcommit=8).start()) as home:
        burst(home, 100 // scale)
    small = partial(Home, max_sandboxes=FITS)
    with closing(small(scratch / "jobs").start()) as home:
        jobs(home, Floor(home, scratch), 1000 // scale)
    with closing(small(scratch / "a").start()) as one, closing(small(scratch / "b").start()) as two:
        put_to_sleep(one, 100 // scale)
        put_to_sleep(two, 1000 // scale)
        sleepers([one, two])
