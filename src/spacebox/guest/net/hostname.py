"""What must differ between clones of one snapshot: randomness, the clock and the name."""

import fcntl
import os
import socket
import struct
import time
from contextlib import suppress

from ..small_files import overwrite, read

_RNDADDENTROPY = 0x4008_5203
_RNDRESEEDCRNG = 0x5207


def reseed(entropy: bytes) -> None:
    fd = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        fcntl.ioctl(fd, _RNDRESEEDCRNG)
    finally:
        os.close(fd)


def set_clock(now: float) -> None:
    time.clock_settime(time.CLOCK_REALTIME, now)


def assume(hostname: str, machine_id: str) -> None:
    socket.sethostname(hostname)
    if read("/etc/machine-id", 64) == f"{machine_id}\n".encode():
        return  # This disk has booted before, and the files are now its owner's to edit.
    inherited = read("/etc/hostname", 64).strip().decode("latin-1")
    hosts = f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{hostname}"
    if inherited.startswith("sbx-"):  # A clone keeps what its parent added.
        hosts = (
            read("/etc/hosts", 2**20).decode("latin-1").replace(inherited, hostname).rstrip("\n")
        )
    for name, text in {"hostname": hostname, "hosts": hosts, "machine-id": machine_id}.items():
        # A full disk or an odd image must not keep the sandbox from starting.
        with suppress(OSError):
            overwrite(f"/etc/{name}", f"{text}\n".encode("latin-1"))
