import json
import os

import pytest

from spacebox.model.errors import SpaceboxError
from tests.support.home import eventually
from tests.support.in_memory.host import NO_BASE_SNAPSHOTS

pytestmark = pytest.mark.in_memory

# The size of asyncio's default pool.
DEFAULT_THREADS = min(32, os.cpu_count() + 4)


def test_slow_disk_work_on_every_shared_thread_holds_up_no_create(make_home):
    home = make_home(warm_pool_size=0, capacity_memory_mib=2**20)
    home.start("tests.integration.node.slow_disk")
    sleepers = [home.create() for _ in range(DEFAULT_THREADS + 1)]
    try:
        with home.http() as api:
            for box in sleepers:
                api.post(f"/v1/sandboxes/{box.id}:suspend").raise_for_status()
        eventually(lambda: len(list(home.paths.home.glob("held-*"))) == DEFAULT_THREADS)
        assert home.create().run("echo hi").stdout == "hi\n"
        assert {box.refresh().state for box in sleepers} == {"suspending"}
    finally:
        (home.paths.home / "go").touch()


def test_a_runtime_without_base_snapshots_boots_every_sandbox(make_home):
    home = make_home()
    home.env[NO_BASE_SNAPSHOTS] = "1"
    box = home.start().create()
    assert box.info.boot_mode == "cold"
    box.files.write("kept", "text")
    box.suspend()
    box.wake()
    (child,) = box.fork(1)
    assert child.files.read_text("kept") == "text"
    assert not home.pooled
    assert not list(home.paths.home.glob("bases/*"))


def test_a_start_that_lacks_hardware_isolation_keeps_the_saved_memory(make_home):
    home = make_home().start()
    box = home.create()
    box.suspend()
    home.kill()
    # As if it had been created while this host's KVM still worked.
    record = home.paths.sandboxes / box.id / "sandbox.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"hardware_only": True}))
    home.start()
    with pytest.raises(SpaceboxError, match="requires hardware isolation"):
        box.boot()
    assert box.refresh().state == "suspended"
    assert (record.parent / "suspended/manifest").exists()
