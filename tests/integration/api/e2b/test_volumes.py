"""E2B's volume calls, through its SDK."""

import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    SandboxException,
    Volume,
    VolumeException,
)


@pytest.fixture
def volume(server):
    return Volume.create("data")


def test_its_files_with_no_sandbox(volume):
    assert [(each.volume_id, each.name) for each in Volume.list()] == [(volume.volume_id, "data")]
    assert volume.make_dir("/a/b", force=True, mode=0o750).mode == 0o750
    written = volume.write_file("/a/file", "one", uid=1001, gid=1002, mode=0o600)
    assert (written.path, written.size, written.uid, written.gid, written.mode) == (
        "/a/file",
        3,
        1001,
        1002,
        0o600,
    )
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a/file", "two")
    again = Volume.connect(volume.volume_id)
    again.write_file("/a/file", "two", force=True)
    assert (again.read_file("/a/file"), again.update_metadata("/a/file", uid=0).uid) == ("two", 0)
    assert [(each.name, each.type.value) for each in volume.list("/a")] == [
        ("b", "directory"),
        ("file", "file"),
    ]
    volume.remove("/a")
    with pytest.raises(NotFoundException):
        volume.remove("/a")
    with pytest.raises(AuthenticationException):
        Volume.create("other").read_file("/a", token=volume.token)
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


def test_one_sandbox_mounts_it_and_a_second_is_told_why_not(volume, create):
    sandbox = create(volume_mounts={"/mnt/data": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
    volume.write_file("/in", "from outside")
    sandbox.commands.run("cp /mnt/data/in /mnt/data/out")
    assert volume.read_file("/out") == "from outside"
    with pytest.raises(SandboxException, match=r"held by sbx_.*one writer"):
        create(volume_mounts={"/mnt/data": "data"})
    sandbox.kill()
    assert create(volume_mounts={"/d": "data"}).files.read("/d/out") == "from outside"
