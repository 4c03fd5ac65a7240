"""The benchmark's measurements and statistics. Each time is what an SDK caller waits for."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from spacebox import Sandbox
from spacebox.model.sandbox.spec import MIB

COMMAND = ["sh", "-c", "echo hi"]
# Lets a warm pool refill, as it would between a user's requests.
_REST_SECONDS = 1
_COMMANDS_PER_ROUND = 10
_FILE = "/tmp/bench"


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
        """The value that one sample in twenty is worse than. For a rate, worse is lower."""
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


def lifecycle_times(create: Callable[[], Sandbox], rounds: int) -> Iterator[Series]:
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        time.sleep(_REST_SECONDS)
        started = time.perf_counter()
        with create() as box:
            times["Create, until it runs"].append((time.perf_counter() - started) * 1000)
            echo(box)
            times["Create and a first command"].append((time.perf_counter() - started) * 1000)
            for _ in range(_COMMANDS_PER_ROUND):
                times["A later command"].append(milliseconds(partial(echo, box)))
            times["Suspend"].append(milliseconds(box.suspend))
            times["Wake and a first command"].append(milliseconds(partial(wake_and_echo, box)))
    return (Series(name, samples) for name, samples in times.items())


def transfers(box: Sandbox, mib: int) -> dict[str, Callable[[], int]]:
    """Return the transfers to time, in the order to run them. Each returns its bytes moved."""
    block, flood = os.urandom(MIB), ["head", "-c", str(mib * MIB), "/dev/zero"]

    def output() -> int:
        process = box.start(flood)
        process.lossless = True
        return sum(len(chunk.data) for chunk in process)

    return {
        "Upload": lambda: box.files.write(_FILE, (block for _ in range(mib))),
        "Download": lambda: sum(map(len, box.files.stream(_FILE))),
        "A command's output": output,
    }


def mib_per_second(work: Callable[[], int]) -> float:
    started = time.perf_counter()
    return work() / MIB / (time.perf_counter() - started)


def echo(box: Sandbox) -> None:
    box.run(COMMAND).check()


def wake_and_echo(box: Sandbox) -> None:
    box.wake()
    echo(box)
