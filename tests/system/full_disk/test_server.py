"""The server on a disk that is nearly full, or full. Its guests are in memory."""

import io
import os
import tarfile

import pytest

from spacebox import CapacityError
from spacebox.model.sandbox.spec import MIB
from tests.support.home import WAIT, eventually
from tests.support.in_memory import host
from tests.system.full_disk.small_disk import MARGIN_MIB, HomeOnDisk, mounted, serving


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    with mounted(tmp_path_factory.mktemp("small"), 400) as disk:
        (cache := disk.path / "cache").mkdir()
        yield from serving(HomeOnDisk(disk, host.make_cache(cache)))


@pytest.fixture
def home(shared_home):
    yield shared_home
    shared_home.disk.empty()
    shared_home.delete_all_and_check()


def grow_disk(home, box, mib):
    """As if the guest had written that much."""
    with (home.paths.sandboxes / box.id / "disk").open("r+b") as disk:
        os.pwrite(disk.fileno(), b"x" * mib * MIB, 1024 * MIB)


def tar_of(data):
    archive, member = io.BytesIO(), tarfile.TarInfo("file")
    member.size = len(data)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def test_no_copy_of_a_disk_takes_the_margin(home):
    box = home.create()
    grow_disk(home, box, 20)
    snapshot = box.checkpoint()
    box.files.write("later", "kept")
    home.disk.leave(MARGIN_MIB + 10)
    attempts = (
        box.checkpoint,
        lambda: box.rollback(snapshot),
        lambda: home.create(snapshot=snapshot),
    )
    with home.disk.never_below(MARGIN_MIB):
        for attempt in attempts:
            with pytest.raises(CapacityError, match="no room for a copy"):
                attempt()
    assert (box.refresh().state, box.files.read_text("later")) == ("running", "kept")


@pytest.mark.parametrize("path", ["/v1/datasets/large", f"/admin/api/v1/blobs/{'0' * 64}"])
def test_no_upload_takes_the_margin(home, path):
    home.disk.leave(MARGIN_MIB + 40)
    with home.disk.never_below(MARGIN_MIB), home.http() as api:
        response = api.put(path, content=tar_of(b"x" * 60 * MIB))
    assert (response.status_code, "no room for" in response.text) == (503, True)
    assert list(home.paths.builds.iterdir()) == []


def test_no_base_snapshot_takes_the_margin(home):
    home.disk.leave(MARGIN_MIB + 10)
    with home.disk.never_below(MARGIN_MIB), pytest.raises(CapacityError, match="a base snapshot"):
        home.create(memory_mib=384)


def test_a_periodic_snapshot_that_is_refused_replaces_none(home):
    box = home.create()
    box.enable_snapshots(interval=1, keep=1)
    eventually(lambda: any(each.state == "ready" for each in box.snapshots()))
    home.disk.leave(MARGIN_MIB - 1)
    eventually(lambda: sorted(each.state for each in box.snapshots()) == ["failed", "ready"])
    assert box.refresh().state == "running"


def test_an_idle_sandbox_that_cannot_be_suspended_says_why(home):
    box = home.create()
    home.disk.leave(MARGIN_MIB - 1)
    box.set_timeout(1)
    why = eventually(lambda: box.refresh().failure_message)
    assert (box.info.state, "can't be suspended" in why, "no room" in why) == ("paused", True, True)
    box.set_timeout(600)
    assert box.run("echo woken").stdout == "woken\n"


def test_a_vm_that_cannot_stop_itself_is_paused_ahead_of_time(home):
    """As on Firecracker. Only a pause that nobody asked for ends by itself."""
    waiting, paused_before, paused_after = boxes = [home.create() for _ in range(3)]
    paused_before.pause()
    home.disk.leave(MARGIN_MIB // 8)
    eventually(lambda: all(box.refresh().state == "paused" for box in boxes))
    paused_after.pause()
    with pytest.raises(CapacityError, match="no room"):
        paused_before.wake()
    home.kill()
    home.start().disk.empty()
    eventually(lambda: waiting.refresh().state == "running")
    assert waiting.run("echo fine").stdout == "fine\n"
    assert [box.refresh().state for box in boxes] == ["running", "paused", "paused"]


def test_readyz_says_when_nothing_can_be_stored(home):
    assert home.readiness().text == "ok"
    home.disk.leave(MARGIN_MIB - 1)
    response = home.readiness()
    assert (response.status_code, "disk is nearly full" in response.text) == (503, True)
    home.disk.empty()
    assert home.readiness().text == "ok"


def test_a_server_starts_and_deletes_on_a_disk_that_stays_full(home):
    running, suspended, stopped = boxes = [home.create() for _ in range(3)]
    snapshot = running.checkpoint()
    suspended.suspend()
    stopped.stop()
    with home.http() as api:
        api.put("/v1/datasets/old", content=tar_of(b"data")).raise_for_status()
    home.process.terminate()
    home.process.wait()
    home.disk.leave(0)
    home.start()

    with home.http() as api:

        def is_refused():
            home.disk.leave(0)
            return api.post("/admin/api/v1/keys", json={"name": "more"}).status_code == 503

        eventually(is_refused)  # Other requests come to fail, and must leave room for the deletes.
        assert api.get("/readyz").status_code == 503
        paths = [f"/v1/sandboxes/{box.id}" for box in boxes]
        for path in (*paths, f"/v1/snapshots/{snapshot.id}", "/v1/datasets/old"):
            home.disk.leave(0)
            api.delete(path, headers=WAIT).raise_for_status()
    assert home.sandboxes() == []
    for folder in (home.paths.sandboxes, home.paths.snapshots, home.paths.templates):
        eventually(lambda folder=folder: not list(folder.iterdir()))
