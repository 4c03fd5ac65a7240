"""Grades a batch of submissions, each in a sandbox of its own.

    python examples/grader.py [COPIES]

The batch may be larger than the host: creates wait for room.
"""

import asyncio
import sys
from collections import Counter

from spacebox import AsyncSandbox, Limits, Result

# The task is to add two numbers. The expected answer never enters a sandbox.
INPUT, EXPECTED = "2 3\n", "5\n"
# The time allows for an emulated guest on a busy host, where Python takes seconds to start.
LIMITS = Limits(cpu_time=8, memory_mib=48, processes=8, output_bytes=65536)
SUBMISSIONS = {
    "correct": "print(sum(map(int, input().split())))",
    "wrong": "print(max(map(int, input().split())))",
    "crashing": "print(int(input()))",
    "looping": "while True: pass",
    "hungry": "hoard = []\nwhile True: hoard.append(b'x' * 2**23)",
    "forking": "import os\nwhile True: os.fork()",
    "printing": "while True: print('5')",
}
ENDINGS = {
    "cpu_limit": "time limit",
    "timeout": "time limit",
    "oom": "memory limit",
    "output_limit": "output limit",
}


def verdict(result: Result) -> str:
    if result.hit_process_limit:
        return "process limit"
    if result.reason in ENDINGS:
        return ENDINGS[result.reason]
    if result.exit_code != 0:
        return "runtime error"
    return "accepted" if result.stdout == EXPECTED else "wrong answer"


async def grade(name: str) -> str:
    async with await AsyncSandbox.create(ephemeral=True) as box:
        await box.files.write("/tmp/main.py", SUBMISSIONS[name])
        # `runner` has no sudo, so it can neither lift the limits nor forge what it used.
        result = await box.run(
            ["python3", "/tmp/main.py"], stdin=INPUT, user="runner", limits=LIMITS, timeout=60
        )
    used = f"{result.cpu_seconds or 0:.2f} s, {(result.peak_memory_bytes or 0) >> 20} MiB"
    print(f"{name:<10}{verdict(result):<15}{used}", flush=True)
    return verdict(result)


async def main(copies: int) -> None:
    verdicts = await asyncio.gather(*map(grade, [*SUBMISSIONS] * copies))
    print(f"{len(verdicts)} graded, {Counter(verdicts)['accepted']} accepted")


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1))
