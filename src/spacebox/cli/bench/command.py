"""The `bench` command."""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from spacebox.cli.options import Memory, Template, Vcpu, sandbox_class
from spacebox.cli.output import JsonFlag, print_table
from spacebox.util.terminal import say

_TRANSFER_ROUNDS = 3


def bench(
    template: Template = "seed",
    vcpu: Vcpu = None,
    memory: Memory = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Sandboxes to time.")] = 10,
    mib: Annotated[int, typer.Option(min=1, max=1024, help="The size of each transfer.")] = 64,
    as_json: JsonFlag = False,
) -> None:
    """Measure how quick your server is, from here. It uses one sandbox at a time."""
    from spacebox.cli.bench import measurements

    create = partial(sandbox_class().create, template, ephemeral=True, vcpu=vcpu, memory_mib=memory)
    with create() as box:  # This first create isn't timed: it may have to build a base snapshot.
        info = box.info
        say(f"{info.runtime} on {info.accelerator}, {info.vcpu} vCPU and {info.memory_mib} MiB")
        transfers = measurements.transfers(box, mib)
        rates = [
            [*map(measurements.mib_per_second, transfers.values())] for _ in range(_TRANSFER_ROUNDS)
        ]
    found = list(measurements.lifecycle_times(create, rounds))
    for name, samples in zip(transfers, zip(*rates, strict=True), strict=True):
        found.append(measurements.Series(f"{name}, {mib} MiB", samples, "MiB/s"))
    if as_json:
        ran_on = {
            name: getattr(info, name) for name in ("runtime", "accelerator", "vcpu", "memory_mib")
        }
        results = [asdict(each) | {"median": each.median, "p95": each.p95} for each in found]
        print(json.dumps({**ran_on, "template": template, "results": results}, indent=2))
    else:
        print_table(("WORK", "MEDIAN", "P95", "N"), [(each.name, *each.cells()) for each in found])
