"""Kubernetes and a container runtime, unpacked into a directory rather than installed.

Debian's containerd would start a service on this machine, and displace Docker's.
"""

import os
import subprocess
from pathlib import Path

import pytest

from spacebox.host import programs
from tests.support.home import installed

_CONDA = (
    *(f"kubernetes-{part}=1.34" for part in ("server", "node", "client")),
    *("kubernetes-helm", "etcd", "coredns"),
)
_DEBIAN = ("containerd", "runc", "containernetworking-plugins", "busybox-static")
_INSTALLED = {
    "buildah": "buildah",
    "mmdebstrap": "mmdebstrap",
    "ip": "iproute2",
    "iptables": "iptables",
}


def run(*argv, **options):
    """The output of a program that must succeed."""
    options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{argv}\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout


class Programs:
    def __init__(self, directory):
        self.conda, self.debian = directory / "conda", directory / "debian"
        self._downloads = directory / "downloads"
        self.cni = self.debian / "usr/lib/cni"
        self.busybox = self.debian / "bin/busybox"
        own = (self.conda / "bin", self.debian / "usr/bin", self.debian / "usr/sbin")
        self.path = ":".join([*map(str, own), "/usr/sbin:/usr/bin:/sbin:/bin"])

    def fetch(self):
        for needed in ("micromamba", "apt-get"):
            if programs.find(needed) is None:
                pytest.skip(f"needs {needed}, to fetch Kubernetes and containerd")
        self._downloads.mkdir(parents=True)
        programs.apt_get(["update"], may_fail=True)
        for program, package in _INSTALLED.items():
            installed(program, package)
        # micromamba notes each environment in the home, so it gets another, with the same settings.
        traceless = dict.fromkeys(("HOME", "MAMBA_ROOT_PREFIX"), str(self._downloads))
        for name in (".condarc", ".mambarc"):
            if (settings := Path.home() / name).exists():
                (self._downloads / name).symlink_to(settings)
        run(
            *("micromamba", "create", "--yes", "--quiet", "--prefix", self.conda),
            *("--override-channels", "--channel", "conda-forge", *_CONDA),
            env=os.environ | traceless,
        )
        run("apt-get", "download", *_DEBIAN, cwd=self._downloads)
        for package in self._downloads.glob("*.deb"):
            run("dpkg-deb", "--extract", package, self.debian)
        if not self.busybox.exists():  # Since trixie.
            self.busybox = self.debian / "usr/bin/busybox"
        return self
