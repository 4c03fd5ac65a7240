"""All that a guest holds, and how it is laid into the files of its memory and its disk."""

import os
import pickle
import struct

from spacebox.guest import wire
from spacebox.guest.requests import IdempotencyCache
from tests.support.in_memory.guest.filesystem import Filesystem

DISK = "disk"
_HEAD = struct.Struct("<8sQ")
_MAGIC = b"inmemory"


def store(path, value):
    """At the start of the file, whose size stays. Returns how many bytes that took."""
    data = pickle.dumps(value)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        return os.pwrite(fd, _HEAD.pack(_MAGIC, len(data)) + data, 0)
    finally:
        os.close(fd)


def load(path):
    """None if nothing was stored there, as on a new disk."""
    with open(path, "rb") as file:
        magic, size = _HEAD.unpack(file.read(_HEAD.size))
        return pickle.loads(file.read(size)) if magic == _MAGIC else None


class Guest:
    def __init__(self, shape):
        """Boots from the disk."""
        self.shape = shape
        self.files = Filesystem(load(DISK))
        self.files.write("/proc/cpuinfo", b"processor : 0\nflags : fpu\n")
        # By mount point, the drive of each writable volume.
        self.volumes = {}
        self.hostname = ""
        # Seconds that it has run for.
        self.clock = 1.0
        self.frozen = False
        self.processes = {}
        self.started = 0
        self.once = IdempotencyCache()
        # As on a serial port, half a frame stays here when a connection ends.
        self.decoder = wire.Decoder(padded=True)

    @property
    def running(self):
        return [process for process in self.processes.values() if process.exit is None]

    def sync(self):
        """What is written after this is lost if the guest is killed."""
        store(DISK, self.files.stored())
        for path, drive in self.volumes.items():
            store(drive, self.files.contents(path))

    def mount(self, drive, path, mode):
        """A private layer is modelled as a copy on the disk."""
        self.files.mkdir(path, parents=True)
        if mode == "rw":
            self.volumes[path] = drive
        if mode in ("rw", "ro") or (mode == "cow" and not self.files.contents(path)):
            self.files.mount(path, load(drive) or {}, mode)

    def run(self):
        """Give each command a turn. Returns the time of the next that is due, if any."""
        turns = [] if self.frozen else [process.run() for process in self.running]
        return min(filter(None, turns), default=None)
