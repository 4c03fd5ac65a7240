"""The account of disk space, and the writers that have no server in front of them."""

import asyncio
import os
import subprocess

import pytest

from spacebox.blobs.storage import Storage
from spacebox.blobs.transfers import Transfers
from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.errors import CapacityError
from spacebox.model.sandbox.spec import MIB
from spacebox.runtime.microvm import pages
from tests.system.full_disk.small_disk import mounted


@pytest.fixture
def disk(tmp_path):
    """With 64 MiB to keep free, and 20 more."""
    with mounted(tmp_path, 160) as disk, space.keeping_free([disk.path], 64 * MIB):
        disk.leave(84)
        yield disk


def test_two_writes_never_count_the_same_room(disk):
    first, second = disk.path / "first", disk.path / "second"
    with space.reserved(first, 15 * MIB, "the first"):
        for written in (0, 10):  # What has been written is not counted twice either.
            first.write_bytes(b"x" * written * MIB)
            space.check(second, 4 * MIB, "the second")
            with pytest.raises(CapacityError, match="no room for the second"):
                space.check(second, 6 * MIB, "the second")
    space.check(second, 9 * MIB, "the second")


def test_room_that_another_program_takes_is_a_refusal_too(disk):
    def write(file):
        with space.reserved(file, MIB, "it"):
            disk.leave(0)
            file.write_bytes(b"x" * MIB)

    with pytest.raises(CapacityError, match="no room for it"):
        write(disk.path / "file")


def test_only_the_pages_that_differ_need_room(disk, tmp_path):
    for name in ("now", "base"):
        files.create_sparse(tmp_path / name, 50 * MIB)
    changes = pages.DirtyMemory(tmp_path / "now", 0, [(0, 50 * MIB)])
    with changes.path.open("r+b", 0) as now:
        now.write(b"x" * 25 * MIB)
        with pytest.raises(CapacityError):
            pages.pack(changes, tmp_path / "base", disk.path / "pages")
        assert not (disk.path / "pages").exists()
        os.pwrite(now.fileno(), bytes(24 * MIB), 0)
        pages.pack(changes, tmp_path / "base", disk.path / "pages")
    assert MIB < (disk.path / "pages").stat().st_size < 2 * MIB


def test_a_write_of_unknown_size_is_ended_before_the_margin(disk):
    async def build():
        async with space.watched(disk.path, "the build"):
            disk.leave(84)
            await asyncio.Future()

    disk.empty()
    with pytest.raises(CapacityError, match="no room for the build"):
        asyncio.run(asyncio.wait_for(build(), 60))


def test_a_bundle_that_does_not_fit_is_neither_fetched_nor_stored(disk, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "disk").write_bytes(os.urandom(30 * MIB))

    async def move():
        far = Transfers(Storage.open((tmp_path / "storage").as_uri(), {}), tmp_path / "cache")
        await far.publish("snapshots/one", folder)
        with pytest.raises(CapacityError, match="no room for the file `disk`"):
            await far.fetch("snapshots/one", disk.path / "fetched")
        near = Transfers(Storage.open((disk.path / "storage").as_uri(), {}), tmp_path / "cache")
        with pytest.raises(CapacityError, match="no room for a copy in the cluster's storage"):
            await near.publish("snapshots/one", folder)

    with disk.never_below(58):  # Three pieces are stored at once.
        asyncio.run(move())


def test_a_read_only_disk_is_not_usable(disk):
    space.check_usable(disk.path)
    subprocess.run(["mount", "-o", "remount,ro", disk.path], check=True)
    with pytest.raises(CapacityError, match="read-only"):
        space.check_usable(disk.path)
