"""The checkpoints by which a backup holds sandboxes that have a VM."""

import os
from contextlib import closing

import pytest

from spacebox import QuotaExceededError, Sandbox
from spacebox.backup import checkpoint_server
from spacebox.model.errors import HostError
from tests.integration.api.tenants import Tenant
from tests.integration.backup.helpers import READ, WRITE, back_up, restore, states
from tests.support.home import cpu_ticks, eventually

_TICKS_OF_REAL_WORK = 100


def kill_a_backup_in_its_checkpoint(home, file):
    with home.spawn("backup", file) as backup:
        try:
            eventually(lambda: backup.poll() is not None or os.listdir(home.paths.snapshots))
            assert backup.poll() is None
        finally:
            backup.kill()
    eventually(lambda: not os.listdir(home.paths.snapshots))
    assert not file.exists()


def test_another_organization_s_paused_sandbox_is_held_whatever_its_quota(server, file, twin):
    with closing(Tenant(server)) as tenant:
        box = Sandbox.create(url=server.url, token=tenant.key)
        box.run(WRITE.format("paused")).check()
        box.pause()
        tenant.limit(storage_mib=1)
        with pytest.raises(QuotaExceededError):
            box.checkpoint()
        operations = server.query("SELECT id FROM operations")

        back_up(server.paths.home, file)

        assert box.refresh().state == "paused"
        assert server.query("SELECT id FROM operations") == operations
        assert (server.query("SELECT id FROM snapshots"), box.snapshots()) == ([], [])
        assert os.listdir(server.paths.snapshots) == []
        box.wake()
        assert box.run(READ).stdout == "paused\npaused\n"
    restore(file, twin.paths.home)
    assert states(twin)[box.id] == "suspended"
    assert os.listdir(twin.paths.snapshots) == []


def test_a_killed_backup_leaves_no_checkpoint(server, box, file):
    kill_a_backup_in_its_checkpoint(server, file)
    assert box.run("echo here").stdout == "here\n"


def test_a_backup_that_gets_no_checkpoint_fails(server, box, file, monkeypatch):
    monkeypatch.setattr(checkpoint_server, "SOCKET", "none")  # As with the first release's server.
    with pytest.raises(HostError, match=f"(?s){box.id} was running.*restart it.*NOT in the backup"):
        back_up(server.paths.home, file)
    assert not file.exists()


def test_a_vm_that_runs_with_no_server_is_held_and_runs_on(make_home, file, twin):
    home = make_home(warm_pool_size=0).start()
    box = home.create()
    box.run(WRITE.format("alone")).check()
    busy = box.start("while :; do :; done")
    vmm = home.jail(box.id).program.pid
    home.kill()

    def check_that_it_runs():
        before = cpu_ticks(vmm)
        eventually(lambda: cpu_ticks(vmm) > before + _TICKS_OF_REAL_WORK, 20)

    kill_a_backup_in_its_checkpoint(home, file)
    check_that_it_runs()
    assert b"sandboxes: 1 whole; " in home.cli("backup", file).stderr
    check_that_it_runs()
    assert os.listdir(home.paths.snapshots) == []
    home.start().connect(box.id).delete()

    restore(file, twin.paths.home)
    restored = twin.start().connect(box.id)
    restored.wake()
    assert [each.id for each in restored.processes()] == [busy.id]
    assert restored.run(READ).stdout == "alone\nalone\n"
    restored.delete()
