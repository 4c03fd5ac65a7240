"""Other programs, installed for comparison alone."""

import subprocess
import sys
import tempfile
from pathlib import Path

from spacebox.host import programs
from spacebox.host.shelf import Shelf
from spacebox.images.debian import Debian
from spacebox.node.equipment import host_arch
from tests.support import CACHE


def from_debian(program, package):
    if programs.find(program) is None:
        programs.apt_get(["install", "--no-install-recommends", package])
    return programs.require(program)


def from_newer_debian(name):
    """A static program that this release may lack. It is unpacked, not installed."""

    def unpack(folder):
        with tempfile.TemporaryDirectory(dir=folder) as root:
            Debian("trixie", host_arch()).unpack([name], Path(root), lambda _: None)
            Path(root, "usr/bin", name).rename(folder / name)

    return programs.find(name) or Shelf(CACHE / "peers").get(name, unpack) / name


def from_pypi(name, *requirements):
    """The `bin` of an environment of its own."""
    environment = CACHE / "peers" / name
    if not (done := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
        done.touch()
    return environment / "bin"
