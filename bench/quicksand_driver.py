"""Runs in quicksand's own environment. It does each line of input, and prints the milliseconds."""

import asyncio
import itertools
import sys
import time

from quicksand import Sandbox


def report(started):
    print((time.perf_counter() - started) * 1000, flush=True)


async def main():
    started = time.perf_counter()
    async with Sandbox(image="alpine", accel=None, memory="512M", boot_timeout=300) as box:
        await box.execute("echo hi")
        report(started)
        for number in itertools.count():
            if not (line := (await asyncio.to_thread(sys.stdin.readline)).strip()):
                return
            started = time.perf_counter()
            if line == "checkpoint":
                await box.checkpoint(f"c{number}")
            else:
                assert (await box.execute(line)).exit_code == 0
            report(started)


asyncio.run(main())
