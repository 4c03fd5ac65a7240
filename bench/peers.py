"""Other programs, installed for comparison alone."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from spacebox.host import programs
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.images.debian import Debian
from spacebox.node.host_assets import host_arch
from tests.support.home import CACHE, children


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

    return programs.find(name) or ArtifactCache(CACHE / "peers").get(name, unpack) / name


def from_pypi(name, *requirements):
    """The `bin` of an environment of its own."""
    environment = CACHE / "peers" / name
    if not (done := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
        done.touch()
    return environment / "bin"


def runsc_do(runsc, argv):
    """Milliseconds to its first line of output."""
    started = time.perf_counter()
    gvisor = [runsc, "--network=none", "--ignore-cgroups", "do", *argv]
    with subprocess.Popen(gvisor, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return (time.perf_counter() - started) * 1000


class Quicksand:
    """One of its sandboxes, from a cold start."""

    def __init__(self, python):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        driver = Path(__file__).parent / "quicksand_driver.py"
        self._process = subprocess.Popen([python, driver], **pipes)
        self.first_command = float(self._process.stdout.readline())

    def do(self, line):
        print(line, file=self._process.stdin)
        return float(self._process.stdout.readline())

    @property
    def pids(self):
        """Its VMM, and the helpers between that and the driver."""
        found = children(self._process.pid)
        for each in found:
            found += children(each.pid)
        return [each.pid for each in found]

    def close(self):
        self._process.communicate()
