"""Integration with systemd: cgroup delegation and readiness notification."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from spacebox.host import programs

_CGROUPS = Path("/sys/fs/cgroup")


def can_delegate() -> bool:
    """Whether systemd runs with cgroup v2. It doesn't delegate v1 to unprivileged users."""
    return Path("/run/systemd/system").is_dir() and (_CGROUPS / "cgroup.controllers").exists()


def delegation_file(uid: int) -> Path:
    return Path(f"/etc/systemd/system/user@{uid}.service.d/spacebox.conf")


def delegation_prefix() -> list[str]:
    """Return the prefix that runs a command in the cgroups that setup delegated to this user.

    A login's own cgroup belongs to root, and only systemd can move a process out of it.
    """
    uid = os.geteuid()
    is_a_service = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    if is_a_service or not delegation_file(uid).exists():
        return []
    if f"/user@{uid}.service/" in Path("/proc/self/cgroup").read_text():
        return []
    # sudo and CI runners don't set this variable.
    prefix = [programs.require("env"), f"XDG_RUNTIME_DIR=/run/user/{uid}"]
    prefix += ["systemd-run", "--user", "--scope", "--quiet", "--collect", "--"]
    probe = subprocess.run([*prefix, "true"], stdin=subprocess.DEVNULL, capture_output=True)
    return prefix if probe.returncode == 0 else []


def notify_ready() -> None:
    """Tell systemd that the server is ready, which lets `systemctl start` return."""
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
