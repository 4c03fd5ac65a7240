"""A small ext4 that only this thread and its children see, and a home on it."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from spacebox.host import files, programs
from spacebox.model.sandbox.spec import MIB
from tests.support.home import REPOSITORY, SPACEBOX, Home
from tests.support.in_memory import host

MARGIN_MIB = 128
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x2_0000
_libc = ctypes.CDLL(None)


class SmallDisk:
    def __init__(self, path):
        self.path = path
        self._filler = path / "filler"
        self._filler.touch()

    @property
    def free_mib(self):
        return shutil.disk_usage(self.path).free / MIB

    def leave(self, mib):
        """Fill it as another program would, until that much is free. 0 leaves not one block."""
        assert os.path.ismount(self.path)
        with self._filler.open("r+b") as file:
            size = os.fstat(file.fileno()).st_size + int((self.free_mib - mib) * MIB)
            file.truncate(min(size, os.fstat(file.fileno()).st_size))
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, size)
            os.fsync(file.fileno())
            if not mib:
                subprocess.run(["sync", "--file-system", self.path], check=True)
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), 4096)

    def empty(self):
        os.truncate(self._filler, 0)
        files.sync(self._filler)

    @contextmanager
    def never_below(self, mib):
        readings, done = [self.free_mib], threading.Event()

        def read():
            while not done.wait(0.002):
                readings.append(self.free_mib)

        (thread := threading.Thread(target=read)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        assert min(readings) >= mib


@contextmanager
def mounted(directory, size_mib):
    if os.geteuid() != 0 or not Path("/dev/loop-control").exists():
        pytest.skip(
            "mounts a small disk, so it needs root and loop devices: sudo make test-storage"
        )
    image, path = directory / "ext4", directory / "disk"
    path.mkdir()
    files.create_sparse(image, size_mib * MIB)
    programs.run("mke2fs", "-q", "-text4", "-b4096", "-m0", "-Elazy_journal_init=1", image)
    with ExitStack() as stack:
        stack.callback(image.unlink)
        stack.enter_context(_private_mounts())
        subprocess.run(["mount", "-o", "loop,noinit_itable", image, path], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        yield SmallDisk(path)


@contextmanager
def _private_mounts():
    directory = Path.cwd()
    with open("/proc/thread-self/ns/mnt") as original:
        if _libc.unshare(_CLONE_NEWNS):
            pytest.skip("mounts a small disk, so it needs the right to make a mount namespace")
        try:
            subprocess.run(["mount", "--make-rslave", "/"], check=True)
            yield
        finally:
            assert _libc.unshare(_CLONE_FS) == _libc.setns(original.fileno(), _CLONE_NEWNS) == 0
            os.chdir(directory)


class HomeOnDisk(Home):
    """Its programs are our own children, since a fork's parent would not see the disk."""

    def __init__(self, disk, in_memory_cache=None, **settings):
        self.disk, self._program = disk, SPACEBOX
        if in_memory_cache:
            self._program = [sys.executable, "-m", host.__name__]
            settings["cache"] = in_memory_cache
        settings = {"min_free_disk_mib": MARGIN_MIB, "warm_pool_size": 0} | settings
        super().__init__(disk.path / "home", **settings)
        self.env["PYTHONPATH"] = str(REPOSITORY)

    def start(self):
        return super().start(self._program)

    def run_cli(self, args, **options):
        argv = [*self._program, *args]
        return subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, **options)

    def readiness(self):
        with self.http() as api:
            return api.get("/readyz")


def serving(home):
    """A fixture's body."""
    try:
        yield home.start()
        home.disk.empty()
        home.delete_all_and_check()
    finally:
        home.disk.empty()
        home.close()
