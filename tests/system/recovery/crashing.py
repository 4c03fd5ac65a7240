"""spacebox, killed at a chosen step. The file `crash-at` in its home holds how many to let pass.

A step is just after anything that changes a VM, a record or the database.
"""

import functools
import inspect
import itertools
import os
import signal
from contextvars import ContextVar
from pathlib import Path

from spacebox.cli import main as cli
from spacebox.control.volumes import versions
from spacebox.host import files
from spacebox.host.isolation.jail import Jail, Jailer
from spacebox.node.agent.client import Agent
from spacebox.node.sandbox import pools
from spacebox.node.storage import snapshot_format
from spacebox.runtime.microvm import vm
from spacebox.runtime.microvm.firecracker import FirecrackerVm
from spacebox.runtime.microvm.qemu import QemuVm
from spacebox.store.queries import operations
from tests.support.in_memory import host
from tests.support.in_memory.runtime import InMemoryInstance, InMemoryRuntime

ARMED = Path(os.environ["SPACEBOX_HOME"], "crash-at")
steps = itertools.count()
counting = ContextVar("counting", default=True)


def step():
    if counting.get() and ARMED.exists() and next(steps) >= int(ARMED.read_text()):
        ARMED.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def watched(function):
    @functools.wraps(function)
    def plain(*args, **options):
        result = function(*args, **options)
        step()
        return result

    @functools.wraps(function)
    async def awaited(*args, **options):
        result = await function(*args, **options)
        step()
        return result

    return awaited if inspect.iscoroutinefunction(function) else plain


def uncounted(refill):
    """The pool's work overlaps a request at no fixed point, so it would renumber the steps."""

    async def in_the_background(pools):
        counting.set(False)
        await refill(pools)

    return in_the_background


def main():
    if host.is_wanted():
        host.install()
    for owner, names in (
        (operations, "claim succeed"),
        (files, "write_atomic remove_tree"),
        (versions, "finish_release"),
        (snapshot_format, "seal"),
        (vm, "write_checkpoint"),
        (Jailer, "start"),
        (InMemoryRuntime, "spawn"),
        (Jail, "destroy"),
        (Agent, "freeze wait_for_identity"),
        (QemuVm, "pause resume _capture"),
        (FirecrackerVm, "pause resume _capture"),
        (InMemoryInstance, "pause resume checkpoint"),
    ):
        for name in names.split():
            setattr(owner, name, watched(getattr(owner, name)))
    pools.Pools._refill = uncounted(pools.Pools._refill)
    pools._has_a_free_cpu = lambda: True
    cli.main()


if __name__ == "__main__":
    main()
