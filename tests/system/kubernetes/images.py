"""Builds the Containerfile with buildah, on a base that needs no container registry."""

import os
import ssl
import sys
from pathlib import Path

from spacebox.host.setup.requirements import DEBIAN_KEYRING
from spacebox.images.debian import Debian, default_suite
from spacebox.node.host_assets import host_arch
from tests.support.home import REPOSITORY
from tests.system.kubernetes.programs import run

BASE, PAUSE, SPACEBOX = (f"localhost/{name}:test" for name in ("base", "pause", "spacebox"))


class Builder:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)

    def buildah(self, *args):
        # Its mounts, and the notes that it keeps in /var/lib whatever its root, end with it.
        private = ("unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /var/lib; "$@"', "-")
        store = ("--root", self.directory / "store", "--runroot", self.directory / "run")
        env = os.environ | {"TMPDIR": str(self.directory)}
        return run(*private, "buildah", *store, "--storage-driver=overlay", *args, env=env).strip()

    def base(self):
        debian, tar = Debian(default_suite(), host_arch()), self.directory / "base.tar"
        options = ("--variant=minbase", f"--keyring={DEBIAN_KEYRING}")
        run("mmdebstrap", *options, debian.suite, tar, *debian.sources())
        self._from_scratch(BASE, tar, "/")

    def pause(self, busybox):
        """What holds a pod's namespaces open."""
        self._from_scratch(PAUSE, busybox, "/busybox", '--entrypoint=["/busybox","sleep","inf"]')
        return self._export(PAUSE)

    def spacebox(self, context=REPOSITORY):
        trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
        self.buildah(
            *("build", "--isolation=chroot", "--pull-never", "--layers", f"--tag={SPACEBOX}"),
            *(f"--build-arg=BASE={BASE}", "--build-arg=RUNTIME=qemu"),
            *([f"--secret=id=ca,src={trusted}"] if trusted else []),
            f"--secret=id=pip,src={self._pip_configuration()}",
            *("--file", context / "deploy/Containerfile", context),
        )
        return self._export(SPACEBOX)

    def _pip_configuration(self):
        """This machine's index, if it has one of its own."""
        lines = run(sys.executable, "-m", "pip", "config", "list").splitlines()
        found = {name: value.strip("'") for name, _, value in (x.partition("=") for x in lines)}
        index = found.get(":env:.index-url") or found.get("global.index-url")
        path = Path(self.directory, "pip.conf")
        path.write_text("[global]\n" + (f"index-url = {index}\n" if index else ""))
        return path

    def _from_scratch(self, name, source, target, *configuration):
        container = self.buildah("from", "scratch")
        self.buildah("add", container, source, target)
        if configuration:
            self.buildah("config", *configuration, container)
        self.buildah("commit", "--rm", container, name)

    def _export(self, name):
        archive = self.directory / f"{name.removeprefix('localhost/').partition(':')[0]}.tar"
        archive.unlink(missing_ok=True)
        self.buildah("push", name, f"docker-archive:{archive}:{name}")
        return archive
