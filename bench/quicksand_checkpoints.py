"""Runs in quicksand's own environment. For each line of input, prints a checkpoint's seconds."""

import asyncio
import itertools
import sys
import time

from quicksand import Sandbox


async def main():
    async with Sandbox(image="alpine", accel=None, memory="512M", boot_timeout=300) as box:
        print("ready", flush=True)
        for number in itertools.count():
            if not await asyncio.to_thread(sys.stdin.readline):
                return
            await box.execute("ls -l /etc /usr/bin > file")
            started = time.perf_counter()
            await box.checkpoint(f"c{number}")
            print(time.perf_counter() - started, flush=True)


asyncio.run(main())
