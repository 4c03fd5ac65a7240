"""The agent's walks of deep trees, on the host's filesystem, where they take a moment."""

import io
import os
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from spacebox.client import datasets
from spacebox.client.files.transfer import archive
from spacebox.guest.builds import copy
from spacebox.guest.builds.layers import LayerTracker
from spacebox.guest.files import archives, operations, trees
from spacebox.guest.files.watches import WatchedTree

# Past the recursion limit, and past PATH_MAX.
DEEP = "dir/" * 1100


@pytest.fixture
def top(tmp_path):
    """pytest could not remove what these tests make."""
    (top := tmp_path / "top").mkdir()
    before = len(os.listdir("/proc/self/fd"))
    yield str(top)
    trees.remove(str(top))
    assert len(os.listdir("/proc/self/fd")) <= before


def plant(root):
    trees.make_directories(f"{root}/{DEEP}")
    with trees.PathShortener() as shorten, open(shorten(f"{root}/{DEEP}file"), "w") as file:
        file.write("deep")


def packed(packing):
    with closing(packing):
        return b"".join(iter(lambda: packing.read(2**20), b""))


def unpack(unpacking, archive):
    unpacking.write(archive)
    archives.TarUpload.commit(unpacking)  # Without the sync of every disk.


def content(root):
    with trees.PathShortener() as shorten, open(shorten(f"{root}/{DEEP}file")) as file:
        return file.read()


def test_a_deep_tree_is_packed_unpacked_and_moved(top):
    plant(f"{top}/a")
    unpack(archives.upload_directory(f"{top}/b"), packed(archives.download_directory(f"{top}/a")))
    trees.move(f"{top}/b", f"{top}/c")
    assert (sorted(os.listdir(top)), content(f"{top}/c")) == (["a", "c"], "deep")


def test_a_deep_tree_is_listed_and_watched_to_its_bottom(top):
    plant(top)
    listing = operations.list_directory(top, {"depth": 5000, "detailed": True})
    assert (len(listing["entries"]), listing["entries"][-1][0]) == (1101, f"{top}/{DEEP}file")
    with closing(WatchedTree(top, recursive=True)) as tree:
        tree.start()
        plant(top)
        assert tree.take_events()["events"] == [(f"{top}/{DEEP}file", "modified")]


def test_a_build_copies_a_deep_tree_between_stages(top):
    plant(f"{top}/a")
    wanted = {"sources": [f"{top}/a"], "parents": False, "exclude": []}
    archive = packed(archives.TarDownload(lambda packer: copy.gather(wanted, packer)))
    args = {"owner": f"{os.getuid()}:{os.getgid()}", "single_file": False, "chmod": None}
    unpack(copy.open_placement(f"{top}/b/", args | {"undated": 0}), archive)
    assert content(f"{top}/b") == "deep"


def test_a_layer_sees_a_change_at_the_bottom_of_a_deep_tree(top):
    trees.make_directories(f"{top}/upper{top}/root/{DEEP}")
    (layers := LayerTracker(lambda: f"{top}/upper")).mark()
    for root in (f"{top}/root", f"{top}/upper{top}/root"):  # As an overlay would show it.
        plant(root)
    with tarfile.open(fileobj=io.BytesIO(packed(archives.TarDownload(layers.pack)))) as layer:
        assert layer.extractfile(f"{top[1:]}/root/{DEEP}file").read() == b"deep"


def test_removal_has_no_limit_of_depth(top):
    fd = os.open(top, os.O_DIRECTORY)
    for _ in range(trees.MAX_DEPTH + 1):
        os.mkdir("d", dir_fd=fd)
        above, fd = fd, os.open("d", os.O_DIRECTORY, dir_fd=fd)
        os.close(above)
    os.close(fd)
    with pytest.raises(OSError, match="4096 levels"):
        archives.download_directory(top)
    operations.remove(f"{top}/d", {"recursive": True})
    assert os.listdir(top) == []


def test_the_sdk_packs_a_deep_directory(top):
    trees.make_directories(f"{top}/{'d/' * 1100}")
    for pack in (archive.pack, datasets._pack):
        pack(Path(top), file := io.BytesIO())
        with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
            assert len(tar.getnames()) == 1100
