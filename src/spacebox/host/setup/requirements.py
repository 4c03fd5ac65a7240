"""Checks that the host has the packages and permissions that spacebox needs."""

import ctypes.util
import os
import pwd
import shlex
import sys
from itertools import takewhile
from pathlib import Path

from spacebox.host import programs
from spacebox.host.arch import Arch
from spacebox.host.setup import apparmor
from spacebox.model.errors import HostError

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
SUBORDINATE_TABLES = {"uid": Path("/etc/subuid"), "gid": Path("/etc/subgid")}

_NOBODY = 65534
# The highest uid that owns a file in the built-in images: the guest's `user`.
_HIGHEST_OWNER = 1000
_USER_NAMESPACE_SWITCHES = {
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}


def missing_to_run(arch: Arch) -> list[str]:
    """List the Debian packages that a server lacks. libseccomp comes with QEMU."""
    needs = {f"qemu-system-{arch.name}": arch.qemu_package, "bwrap": "bubblewrap"}
    return _missing(
        needs | {"mke2fs": "e2fsprogs", "setpriv": "util-linux", "prlimit": "util-linux"}
    )


def missing_for_network() -> list[str]:
    """Only the library is needed. The `nftables` package would also install a firewall service."""
    return [] if ctypes.util.find_library("nftables") else ["libnftables1"]


def missing_to_verify() -> list[str]:
    return _missing({"ip": "iproute2"})


def missing_to_build() -> list[str]:
    """List the packages that are missing for building the guest's images."""
    needs = {"mmdebstrap": "mmdebstrap", "mksquashfs": "squashfs-tools", "gpg": "gpg"}
    needs |= {"lz4": "lz4", "zstd": "zstd", "mount": "mount", "depmod": "kmod"}
    if os.geteuid() != 0:
        needs["newuidmap"] = "uidmap"
    return _missing(needs) + ([] if DEBIAN_KEYRING.exists() else ["debian-archive-keyring"])


def missing_for_templates() -> list[str]:
    """List the packages that are missing for making templates from container images."""
    needs = {"mksquashfs": "squashfs-tools", "sqfs2tar": "squashfs-tools-ng"}
    return _missing(needs)


def missing_for_a_plain_user() -> list[str]:
    return _missing({"newuidmap": "uidmap", "setfacl": "acl"})


def setup_for(user: str) -> str:
    """Return the setup command for `user`, by full path: sudo's PATH has no virtual environment."""
    script = Path(sys.executable).with_name("spacebox")
    program = str(script) if script.exists() else "spacebox"
    return shlex.join(["sudo", program, "setup", "--user", user])


def setup_for_this_user() -> str:
    return setup_for(_our_name())


def subordinate_ranges(table: Path) -> list[tuple[str, range]]:
    """Read the owners and ranges in /etc/subuid or /etc/subgid."""
    rows = [line.split(":") for line in table.read_text().split()] if table.exists() else []
    valid = (row for row in rows if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal())
    return [(owner, range(int(first), int(first) + int(size))) for owner, first, size in valid]


def ranges_of(name: str, uid: int, table: Path) -> list[range]:
    return [ids for owner, ids in subordinate_ranges(table) if owner in (name, str(uid))]


def is_too_small(ids: range) -> bool:
    return len(ids) <= _HIGHEST_OWNER


def removal_of_small_ranges(name: str, uid: int) -> str | None:
    """Return the command that removes leading ranges that are too small, if there are any.

    mmdebstrap uses the first range, so adding one wouldn't help. We never run the command
    ourselves, because existing files may have those ids.
    """
    options = [
        f"--del-sub{kind}s={ids.start}-{ids.stop - 1}"
        for kind, table in SUBORDINATE_TABLES.items()
        for ids in takewhile(is_too_small, ranges_of(name, uid, table))
    ]
    return shlex.join(["sudo", "usermod", *options, name]) if options else None


def subordinate_ids_fix() -> str | None:
    """Return the command that gives this user the subordinate ids for image builds, if needed."""
    if (uid := os.geteuid()) == 0:
        return None
    name = _our_name()
    if removal := removal_of_small_ranges(name, uid):
        return f"{removal} && {setup_for(name)}"
    has_both = all(ranges_of(name, uid, table) for table in SUBORDINATE_TABLES.values())
    return None if has_both else setup_for(name)


def closed_user_namespace_switch() -> str | None:
    """Return the command that enables user namespaces, if disabled. Only the operator runs it."""
    for switch, (closed, opened) in _USER_NAMESPACE_SWITCHES.items():
        path = Path("/proc/sys", *switch.split("."))
        if path.exists() and path.read_text().strip() == closed:
            return f"sudo sysctl {switch}={opened}"
    return None


def jail_obstacle() -> tuple[str, str] | None:
    """Return why bubblewrap can't make a jail here, and the fix."""
    argv = [programs.require("bwrap"), "--unshare-all", "--unshare-user", "--ro-bind", "/", "/"]
    argv += ["--proc", "/proc", "/bin/true"]
    if os.geteuid() == 0:  # Root's jails also run unprivileged, so test that way.
        argv = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *argv]
    try:
        programs.run(*argv)
    except HostError as error:
        output = error.message.partition(" failed: ")[2] or error.message
        if fix := closed_user_namespace_switch():
            return output, fix
        if apparmor.restricts():
            return f"AppArmor restricts user namespaces: {output}", setup_for_this_user()
        return output, "allow user namespaces; in a container, run it privileged"
    return None


def _our_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _missing(packages: dict[str, str]) -> list[str]:
    return [package for program, package in packages.items() if programs.find(program) is None]
