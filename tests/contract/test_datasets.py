"""Datasets, through everything that a sandbox goes through."""

import hashlib
import os
from functools import partial

import pytest

from spacebox import Dataset, InvalidRequestError, NotFoundError
from tests.support.home import eventually


@pytest.fixture
def datasets(server):
    access = {"url": server.url, "token": server.token}
    yield lambda method: partial(getattr(Dataset, method), **access)
    for each in Dataset.list(**access):
        Dataset.delete(each.name, **access)
    eventually(lambda: not list(server.paths.templates.glob("dataset:*")))


def test_one_copy_serves_all_and_lasts_through_suspend_fork_and_boot(server, datasets, tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    for name in ("a", "b", "deep/c"):
        (tmp_path / "set" / name).write_bytes(os.urandom(2**20))
    (tmp_path / "set/a").chmod(0o600)
    (tmp_path / "set/.wh.a").write_text("in an image's layer, this would delete a")
    (tmp_path / "note.txt").write_text("old")
    datasets("upload")("big", tmp_path / "set")
    datasets("upload")("note", tmp_path / "note.txt")

    def reads(box, name):
        """Each file is read only once, so that no page cache can stand in for the drive."""
        found = box.run(["md5sum", f"/data/{name}"], user="runner").check().stdout.split()[0]
        return found == hashlib.md5((tmp_path / "set" / name).read_bytes()).hexdigest()

    mounts = {"/data": "big", "/home/user/notes": "note", "/mnt/disk/notes": "note"}
    box, second = server.create(datasets=mounts), server.create(datasets={"/data": "big"})
    assert (box.info.boot_mode, box.info.datasets) == ("snapshot", mounts)
    assert (reads(box, "a"), reads(box, ".wh.a")) == (True, True)
    copies = {
        (server.paths.sandboxes / each.id / "dataset0").stat().st_ino for each in (box, second)
    }
    assert len(copies) == 1
    second.delete()
    write = "d=$(findmnt -no SOURCE /data); blockdev --setrw $d; echo x > $d && sync $d"
    assert box.run(write, user="root").exit_code != 0
    assert "Read-only" in box.run("touch /data/x", user="root").stderr

    (tmp_path / "note.txt").write_text("new")
    datasets("upload")("note", tmp_path / "note.txt")
    datasets("delete")("big")
    box.suspend()
    box.wake()
    assert reads(box, "b")
    [child] = box.fork()
    box.delete()
    assert (child.info.datasets, reads(child, "deep/c")) == (mounts, True)
    child.stop()
    child.boot()
    assert (reads(child, "a"), child.files.read_text("notes/note.txt")) == (True, "old")
    assert child.files.read_text("/mnt/disk/notes/note.txt") == "old"
    assert server.create(datasets={"/n": "note"}).files.read_text("/n/note.txt") == "new"


def test_what_can_t_be_mounted_is_refused(server, api, datasets, tmp_path):
    (tmp_path / "file").touch()
    datasets("upload")("small", tmp_path)
    for body in (b"", b"no tar" * 200):
        assert api.put("/v1/datasets/small", content=body).status_code == 400
    assert [each.name for each in datasets("list")()] == ["small"]
    with pytest.raises(NotFoundError, match="no dataset absent"):
        server.create(datasets={"/data": "absent"})
    refusals = {
        "absolute": ["data"],
        "/proc": ["/data/../proc/x"],
        "inside another": ["/a", "/a/b"],
        "at most 4": ["/a", "/b", "/c", "/d", "/e"],
        "small can't be mounted": ["/usr/bin/bash"],
    }
    for message, paths in refusals.items():
        with pytest.raises(InvalidRequestError, match=message):
            server.create(datasets=dict.fromkeys(paths, "small"))
