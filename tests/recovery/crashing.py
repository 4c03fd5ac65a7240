"""spacebox, killed at a chosen step. The file `crash-at` in its home holds how many to let pass.

A step is just after anything that changes a VM, a record or the database.
"""

import functools
import inspect
import itertools
import os
import signal
from pathlib import Path

from spacebox.cli.main import main
from spacebox.host import files
from spacebox.host.jail import Jail, Jailer
from spacebox.node import saved
from spacebox.node.agent import Agent
from spacebox.store import operations
from spacebox.vmm.firecracker import FirecrackerMachine
from spacebox.vmm.qemu import QemuMachine

ARMED = Path(os.environ["SPACEBOX_HOME"], "crash-at")
steps = itertools.count()


def step():
    if ARMED.exists() and next(steps) >= int(ARMED.read_text()):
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


for owner, names in (
    (operations, "claim succeed"),
    (files, "write_atomic remove_tree"),
    (saved, "store_memory seal"),
    (Jailer, "start"),
    (Jail, "destroy"),
    (Agent, "freeze initialise"),
    (QemuMachine, "pause resume capture"),
    (FirecrackerMachine, "pause resume capture"),
):
    for name in names.split():
        setattr(owner, name, watched(getattr(owner, name)))
main()
