"""Two namespaces on one wire: a host for spacebox, and everything that it can reach."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from spacebox.host import programs

# Most of these look public, since the gateway refuses the ranges that are set aside for examples.
HOST, ROUTER, RESOLVER, PROXY = "11.22.33.1", "11.22.33.2", "11.22.33.53", "11.22.33.40"
A, F, FRONT, V6 = "11.22.33.10", "11.22.33.20", "11.22.33.30", "2600:1::10"
LISTED, MIRROR = "10.9.8.7", "10.7.7.7"
INWARD = {
    "private": "192.168.7.7",
    "cgnat": "100.64.7.7",
    "metadata": "169.254.169.254",
    "unique-local": "fd00::7",
    "nat64": "64:ff9b::c0a8:707",
    "6to4": "2002:c0a8:707::1",
    "teredo": "2001:0:b16:2102::3f57:f8f8",
}

_CLONE_NEWNET = 0x4000_0000
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    def __init__(self, of_process=None):
        if of_process:
            self.fd = os.open(f"/proc/{of_process}/ns/net", os.O_RDONLY)
            return
        with _returning():
            assert _libc.unshare(_CLONE_NEWNET) == 0
            self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """For this thread, and the threads and processes that it starts meanwhile."""
        with _returning():
            assert _libc.setns(self.fd, _CLONE_NEWNET) == 0
            yield

    def wire_to(self, other):
        self.ip(f"link add wire type veth peer name wire netns /proc/{os.getpid()}/fd/{other.fd}")

    def ip(self, *commands):
        with self.entered():
            subprocess.run(
                [programs.require("ip"), "-batch", "-"],
                input="\n".join(commands),
                text=True,
                check=True,
            )


@contextmanager
def _returning():
    with open("/proc/thread-self/ns/net") as before:
        try:
            yield
        finally:
            assert _libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def build():
    if programs.find("ip") is None:
        programs.apt_get(["install", "--no-install-recommends", "iproute2"])
    host, internet = Namespace(), Namespace()
    host.wire_to(internet)
    remote = [RESOLVER, PROXY, A, F, FRONT, V6, LISTED, MIRROR, *INWARD.values()]
    internet.ip(
        f"address add {ROUTER}/24 dev wire",
        "address add 2600:1::2/64 dev wire nodad",
        *(f"address add {each} dev wire" + " nodad" * (":" in each) for each in remote),
        "link set wire up",
    )
    host.ip(
        f"address add {HOST}/24 dev wire",
        "address add 2600:1::1/64 dev wire nodad",
        "link set wire up",
        f"route add default via {ROUTER}",
        "route add ::/0 via 2600:1::2",
    )
    return host, internet
