"""An in-memory server whose restored guests give no answer while the home has a file `stall`."""

import os

from spacebox.config.paths import Paths
from tests.support.in_memory import host
from tests.support.in_memory.runtime import InMemoryRuntime


def main():
    start = InMemoryRuntime.start_from_base
    stall = Paths.from_environment(os.environ).home / "stall"

    async def slowly(runtime, vm):
        machine = await start(runtime, vm)
        if stall.exists():
            await machine.pause()
        return machine

    InMemoryRuntime.start_from_base = slowly
    host.main()
