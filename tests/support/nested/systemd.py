"""Usage, as root on x86_64: python -m tests.support.nested.systemd [USER]

Boots the emulated host twice, with Debian installed and systemd as PID 1. There `systemd.sh`
prepares it for USER, a plain user unless that is root, and drives the units of deploy/systemd.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from spacebox.host import files, programs
from spacebox.host.artifact_cache import ArtifactCache, cache_key
from tests.integration.host.programs import apparmor_4
from tests.support.home import CACHE, REPOSITORY
from tests.support.nested import host

# It has no network, so all that `setup --user` would install is there already.
PACKAGES = (
    *("systemd-sysv", "udev", "dbus", "libpam-systemd", "kmod", "python3", "acl", "uidmap"),
    *("bubblewrap", "e2fsprogs", "iproute2", "libnftables1", "qemu-system-x86"),
    *("mmdebstrap", "gpg", "kmod", "lz4", "zstd", "squashfs-tools", "squashfs-tools-ng"),
)
UNIT = """
[Unit]
Wants=default.target
After=default.target
SuccessAction=poweroff
FailureAction=poweroff

[Service]
Type=oneshot
ExecStart=/bin/sh /trial
StandardOutput=tty
"""
COMMAND = """#!/bin/sh
PYTHONPATH=/spacebox/src:/python exec python3 -m spacebox "$@"
"""


def installed_system():
    def build(folder):
        host.DEBIAN.install(PACKAGES, "true", folder / "root", host.say)

    artifacts = ArtifactCache(CACHE / "emulated-systemd")
    folder = artifacts.get(cache_key("system", host.DEBIAN.suite, PACKAGES), build)
    artifacts.keep_newest(1)
    return folder / "root"


def main(user="alice"):
    boot, unpacked = host.parts()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        root, disk = Path(scratch, "root"), Path(scratch, "disk")
        programs.run("unsquashfs", "-quiet", "-dest", root, installed_system())
        programs.run("tar", "-xf", unpacked / "system.tar", "-C", root, "./python")
        host.add_spacebox(root)
        shutil.copytree(REPOSITORY / "deploy/systemd", root / "spacebox/deploy/systemd")
        (root / "usr/local/bin/spacebox").write_text(COMMAND)
        (root / "usr/local/bin/spacebox").chmod(0o755)
        shutil.copytree(apparmor_4(), root / "apparmor", symlinks=True)
        (root / "start").write_text(
            "exec /lib/systemd/systemd --unit=trial.service --show-status=error"
        )
        units = root / "etc/systemd/system"
        (units / "trial.service").write_text(UNIT)
        script = f"bash /spacebox/tests/support/nested/systemd.sh {user}"
        (root / "trial").write_text(f'{script}; echo "{host.VERDICT} $?"')
        (root / "etc/machine-id").write_text("1" * 32)
        (units / "serial-getty@ttyS0.service").symlink_to("/dev/null")
        files.create_sparse(disk, 16 * 2**30)
        programs.run("mke2fs", "-qF", "-t", "ext4", "-d", root, disk)
        return host.power_on(boot, disk) or host.power_on(boot, disk)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
