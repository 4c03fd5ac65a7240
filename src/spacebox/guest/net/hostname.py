"""Sets the guest's hostname and DNS resolver, and the files in /etc that hold them."""

import os
import re
import socket
from contextlib import suppress

from ..small_files import overwrite, read

_HOSTS = "/etc/hosts"
_MAX_HOSTS_BYTES = 2**20
_LOOPBACK_NAMES = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"


def set_resolver(address: str) -> None:
    with suppress(OSError):  # A full disk must not keep the sandbox from starting.
        if os.path.islink("/etc/resolv.conf"):
            os.unlink("/etc/resolv.conf")
        overwrite("/etc/resolv.conf", f"nameserver {address}\n".encode())


def set_hostname(hostname: str, machine_id: str) -> None:
    socket.sethostname(hostname)
    if read("/etc/machine-id", 64) == f"{machine_id}\n".encode():
        return  # This disk has booted before, so keep any edits that the user has made.
    inherited = read("/etc/hostname", 64).strip().decode("latin-1")
    hosts = _default_hosts(hostname)
    if inherited.startswith("sbx-"):  # A clone keeps the entries that its parent added.
        hosts = read(_HOSTS, _MAX_HOSTS_BYTES).decode("latin-1").replace(inherited, hostname)
        # What was running before the clone still has the old name in its HOSTNAME.
        hosts = "\n".join([hosts.rstrip("\n"), f"127.0.0.1\t{inherited}"])
    for name, text in {"hostname": hostname, "hosts": hosts, "machine-id": machine_id}.items():
        # A full disk or an odd image must not keep the sandbox from starting.
        with suppress(OSError):
            overwrite(f"/etc/{name}", f"{text}\n".encode("latin-1"))


def repair_hosts(hostname: str) -> None:
    """A crash soon after a write can leave /etc/hosts empty, or with zeros in place of its end."""
    hosts = read(_HOSTS, _MAX_HOSTS_BYTES).decode("latin-1")
    if (not hosts or "\0" in hosts) and len(hosts) < _MAX_HOSTS_BYTES:
        lines = re.split("\n\0*|\0+", hosts.rstrip("\n\0"))
        lines += [line for line in _default_hosts(hostname).split("\n") if line not in lines]
        with suppress(OSError):  # A full disk must not keep the sandbox from starting.
            overwrite(_HOSTS, "\n".join([*lines, ""]).lstrip("\n").encode("latin-1"))


def _default_hosts(hostname: str) -> str:
    # Not Debian's 127.0.1.1: a server that binds to $HOSTNAME must be reached as localhost.
    return f"{_LOOPBACK_NAMES}127.0.0.1\t{hostname}"
