import asyncio
import threading
from unittest.mock import AsyncMock

import pytest

from spacebox.config.settings import Settings
from spacebox.model.errors import NotRunningError
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import BootInfo
from spacebox.node.sandbox.hosted import HostedSandbox, NodeContext
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import DISK


def test_a_failed_suspend_does_not_undo_the_loss_of_its_vm(tmp_path, monkeypatch):
    """The loss is found while the suspend is writing its old record back."""
    writing, lost, written = threading.Event(), threading.Event(), []

    def write(record, _directory):
        if record.state == "live":
            writing.set()
            assert lost.wait(60)
        written.append(record.state)

    monkeypatch.setattr(Record, "write", write)
    (tmp_path / DISK).touch()

    async def race():
        network = AsyncMock(**{"detach.side_effect": lambda _: lost.set()})
        async with asyncio.TaskGroup() as tasks:
            context = NodeContext(Settings(), tasks, asyncio.Queue(), network)
            sandbox = HostedSandbox(
                tmp_path,
                Record.model_construct(boot=BootInfo("qemu", "tcg", "cold", "", ())),
                context,
            )
            suspending = asyncio.create_task(sandbox.suspend())
            assert await asyncio.to_thread(writing.wait, 60)
            await sandbox._on_loss("the VM ended unexpectedly")
            with pytest.raises(NotRunningError):
                await suspending
        return sandbox.state

    assert asyncio.run(race()) is State.FAILED
    assert written[-1] == "failed"
