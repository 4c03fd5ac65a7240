"""What the host must have installed and allowed."""

import ctypes.util
import os
import pwd
from pathlib import Path

from spacebox.host import programs
from spacebox.model.arch import Arch
from spacebox.model.errors import HostError

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_USER_NAMESPACE_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}


def missing_to_run(arch: Arch) -> list[str]:
    """Debian's names for the packages that a server lacks. libseccomp comes with QEMU."""
    needs = {f"qemu-system-{arch.name}": arch.qemu_package, "bwrap": "bubblewrap"}
    return _missing(needs | {"mke2fs": "e2fsprogs", "setpriv": "util-linux"})


def missing_for_network() -> list[str]:
    """Just the library: the `nftables` package would bring a firewall service to the host."""
    return [] if ctypes.util.find_library("nftables") else ["libnftables1"]


def missing_to_verify() -> list[str]:
    return _missing({"ip": "iproute2"})


def missing_to_build() -> list[str]:
    """Likewise for building the guest's images."""
    needs = {"mmdebstrap": "mmdebstrap", "mksquashfs": "squashfs-tools", "gpg": "gpg"}
    needs |= {"lz4": "lz4", "zstd": "zstd", "mount": "mount"}
    if os.geteuid() != 0:
        needs["newuidmap"] = "uidmap"
    return _missing(needs) + ([] if DEBIAN_KEYRING.exists() else ["debian-archive-keyring"])


def missing_for_templates() -> list[str]:
    """Likewise for making templates from container images. libzstd comes with the first."""
    needs = {"mksquashfs": "squashfs-tools", "sqfs2tar": "squashfs-tools-ng", "skopeo": "skopeo"}
    return _missing(needs)


def subordinate_ids_fix() -> str | None:
    """A plain user needs a range of ids to build an image whose files have several owners."""
    if (uid := os.geteuid()) == 0:
        return None
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = str(uid)
    tables = (Path("/etc/subuid"), Path("/etc/subgid"))
    rows = [table.read_text().splitlines() if table.exists() else [] for table in tables]
    if all(any(row.split(":")[0] in (name, str(uid)) for row in each) for each in rows):
        return None
    return f"sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 {name}"


def jail_obstacle() -> tuple[str, str] | None:
    """Why bubblewrap can't make a jail here, and the fix."""
    namespaces = ["--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "--proc", "/proc"]
    try:
        programs.run("bwrap", *namespaces, "true")
    except HostError as error:
        for switch, (closed, opened) in _USER_NAMESPACE_SWITCHES.items():
            path = Path("/proc/sys", *switch.split("."))
            if path.exists() and path.read_text().strip() == closed:
                return error.message, f"sudo sysctl {switch}={opened}"
        return error.message, "allow user namespaces; in a container, run it privileged"
    return None


def _missing(packages: dict[str, str]) -> list[str]:
    return [package for program, package in packages.items() if programs.find(program) is None]
