import mmap
import os
import subprocess
from ctypes import addressof, c_char
from pathlib import Path

import pytest

from spacebox.node.storage.snapshot_format import checksum
from spacebox.runtime.base import InstanceError
from spacebox.runtime.microvm import pages
from spacebox.runtime.microvm.pages import PAGE
from spacebox.runtime.microvm.vm import write_checkpoint


def test_only_the_pages_that_differ_are_stored_and_they_go_back(tmp_path):
    (base := tmp_path / "base").write_bytes(os.urandom(600 * PAGE))
    with base.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    memory[PAGE : 300 * PAGE] = bytes(299 * PAGE)  # Zeros are a difference too.
    memory[400 * PAGE] = memory[400 * PAGE]  # Written, and the same.
    memory[-1] ^= 1
    origin = addressof(c_char.from_buffer(memory))
    ranges = list(pages.private_ranges(os.getpid(), origin, len(memory)))
    assert [(start // PAGE, end // PAGE) for start, end in ranges] == [
        (1, 300),
        (400, 401),
        (599, 600),
    ]
    pages.pack(pages.DirtyMemory(Path("/proc/self/mem"), origin, ranges), base, tmp_path / "pages")
    assert (tmp_path / "pages").stat().st_size // PAGE == 300
    (merged := tmp_path / "merged").write_bytes(base.read_bytes())
    pages.unpack(tmp_path / "pages", merged)
    assert merged.read_bytes() == memory[:]


def test_a_checksum_ignores_holes_but_not_what_appears_in_one(tmp_path):
    with (sparse := tmp_path / "sparse").open("wb") as file:
        for offset in (5, 2**20 + 5, 2**20 + 3 * PAGE, 2**22):
            file.seek(offset)
            file.write(b"data")
    (dense := tmp_path / "dense").write_bytes(content := sparse.read_bytes())
    assert checksum(sparse) == checksum(dense)
    dense.write_bytes(content[: 2**21] + b"x" + content[2**21 + 1 :])
    assert checksum(sparse) != checksum(dense)


@pytest.mark.parametrize("reaping", [0, os.WNOWAIT], ids=["gone", "a zombie"])
def test_a_vmm_that_dies_while_it_is_saved_is_no_fault_of_the_host(tmp_path, reaping):
    (folder := tmp_path / "saved").mkdir()
    with subprocess.Popen(["true"]) as vmm:
        os.waitid(os.P_PID, vmm.pid, os.WEXITED | reaping)
        ranges = pages.private_ranges(vmm.pid, 0, PAGE)
        with pytest.raises(InstanceError, match="the VM ended"):
            write_checkpoint(
                tmp_path, pages.DirtyMemory(Path(f"/proc/{vmm.pid}/mem"), 0, ranges), PAGE, folder
            )
