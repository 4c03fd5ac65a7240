"""Finds, runs and installs the host's programs."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from spacebox.model.errors import HostError

_found: dict[str, str] = {}


def find(name: str) -> str | None:
    # A plain user's PATH lacks sbin, where mke2fs lives.
    path = os.environ.get("PATH", "") + ":/usr/bin:/bin:/usr/sbin:/sbin"
    return shutil.which(name, path=path)


def require(name: str) -> str:
    if name not in _found:
        path = find(name)
        if path is None:
            raise HostError(f"{name} is not installed; run `spacebox setup`")
        _found[name] = path
    return _found[name]


def run(name: str, *args: str | Path, stdin: bytes = b"") -> bytes:
    """Run a program to its end and return its output."""
    result = subprocess.run([require(name), *args], input=stdin, capture_output=True, check=False)
    if result.returncode != 0:
        raise HostError(f"{name} failed: {result.stderr.decode(errors='replace').strip()[-2000:]}")
    return result.stdout


def install(packages: Sequence[str]) -> None:
    if find("apt-get") is None:
        raise HostError(f"install these and run this again: {', '.join(packages)}")
    apt_get(["update"], may_fail=True)  # It often fails because of an unrelated source.
    apt_get(["install", "--no-install-recommends", *packages])


def apt_get(args: Sequence[str], *, may_fail: bool = False) -> None:
    """Run apt-get as root, on the user's terminal, where sudo can ask for a password."""
    command = ["apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=600", *args]
    by_hand = "run this as root, then `spacebox setup` again: apt-get " + " ".join(args)
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if sudo and find("sudo") is None:
        raise HostError(f"sudo is not installed; {by_hand}")
    argv = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *command]
    failed = subprocess.run(argv, stdout=subprocess.DEVNULL, check=False).returncode != 0
    if failed and not may_fail:
        raise HostError(f"apt-get failed; {by_hand}")
