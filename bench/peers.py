"""Other programs, installed for comparison alone."""

import subprocess
import sys

from spacebox.host import programs
from tests.support import CACHE


def from_debian(program, package):
    if programs.find(program) is None:
        programs.apt_get(["install", "--no-install-recommends", package])
    return programs.require(program)


def from_pypi(name, *requirements):
    """The `bin` of an environment of its own."""
    environment = CACHE / "peers" / name
    if not (done := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
        done.touch()
    return environment / "bin"
