"""An emulated x86_64 machine with working KVM, because QEMU emulates AMD's virtualisation.

It has no network device. Its disk holds Debian's Python and QEMU, this checkout and the guest's
images, all unpacked rather than installed, so that any architecture can build it.
"""

import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from spacebox.host import files, programs
from spacebox.host.arch import ARCHES
from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.images import kernel, templates, tools
from spacebox.images.debian import Debian, default_suite, squashfs_command
from spacebox.images.recipes import REQUIRED, Recipes
from tests.support.home import CACHE, REPOSITORY

DEBIAN = Debian(default_suite(), ARCHES["x86_64"])
PACKAGES = (
    *("base-files", "bubblewrap", "busybox-static", "coreutils", "dash", "e2fsprogs"),
    *("git", "iproute2", "libnftables1", "python3", "qemu-system-x86", "util-linux"),
    *("bash", "docker-registry", "libc-bin", "squashfs-tools", "squashfs-tools-ng"),
)
MODULES = (
    *("virtio_pci", "virtio_blk", "kvm-amd", "tun", "veth", "crc32c_generic"),
    *("nft_chain_nat", "nft_ct", "nft_limit", "nft_redir"),
)
INIT = """#!/bin/busybox sh
set -e
export PATH=/bin
busybox mount -t devtmpfs dev /dev
for module in /modules/*; do busybox insmod "$module"; done
busybox mount -t ext4 /dev/vda /tools
busybox mount --move /dev /tools/dev
exec busybox switch_root /tools /bin/dash /start
"""
START = """
export PATH=/usr/bin:/bin:/usr/sbin:/sbin HOME=/root LANG=C.UTF-8 PYTHONPATH=/spacebox/src:/python
busybox mount -t proc proc /proc
busybox mount -t sysfs sys /sys
busybox mount -t cgroup2 -o favordynmods cgroup /sys/fs/cgroup
busybox ip link set lo up
cd /spacebox
{command} < /dev/null
echo "{verdict} $?"
busybox poweroff -f
"""
VERDICT = "the emulated host's exit code:"
SECONDS = 3 * 3600


def say(step):
    print(f"emulated host: {step}", flush=True)


def run(command, env, firecracker, more_templates=()):
    """Run a shell command in the checkout, inside the host. Returns its exit code."""
    if programs.find("qemu-system-x86_64") is None:
        programs.apt_get(["install", "--no-install-recommends", DEBIAN.arch.qemu_package])
    boot, system = parts()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        root, disk = Path(scratch, "root"), Path(scratch, "disk")
        root.mkdir()
        programs.run("tar", "-xf", system / "system.tar", "-C", root)
        add_spacebox(root, more_templates)
        if firecracker:
            shutil.copy(firecracker, root / "usr/bin/firecracker")
        env = env | {"SPACEBOX_CACHE": "/cache", "SPACEBOX_DEBIAN_SUITE": DEBIAN.suite}
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
        (root / "start").write_text(exports + START.format(command=command, verdict=VERDICT))
        files.create_sparse(disk, 16 * 2**30)
        programs.run("mke2fs", "-qF", "-t", "ext4", "-O", "^has_journal", "-d", root, disk)
        return power_on(boot, disk)


def parts():
    """The folders with its kernel and with its system.tar."""
    artifacts = ArtifactCache(CACHE / "emulated-host")
    boot = artifacts.get(
        cache_key("kernel", DEBIAN.suite, MODULES, INIT),
        lambda folder: kernel.build(DEBIAN, folder, say, MODULES, INIT),
    )
    pins = (REPOSITORY / "constraints.txt").read_text()
    system = artifacts.get(
        cache_key("system", DEBIAN.suite, PACKAGES, _needs(), pins), _build_system
    )
    artifacts.keep_newest(4)
    return boot, system


def _needs():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], "pytest", "pytest-timeout"]


def _build_system(folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch)
        DEBIAN.unpack(PACKAGES, root, say)
        version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 28, 34)]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *platforms]
        pip += ["--only-binary=:all:", f"--python-version={version}", "--target", root / "python"]
        say("installing Python packages")
        subprocess.run([*pip, "-c", REPOSITORY / "constraints.txt", *_needs()], check=True)
        for directory in (root / f"usr/lib/python{version}", root / "python"):
            tools.compile_bytecode(DEBIAN, root, directory)
        programs.run("tar", "-cf", folder / "system.tar", "-C", root, ".")


def add_spacebox(root, more_templates=()):
    checkout, without_bytecode = root / "spacebox", shutil.ignore_patterns("__pycache__")
    for name in ("src", "tests"):
        shutil.copytree(REPOSITORY / name, checkout / name, ignore=without_bytecode)
    shutil.copy(REPOSITORY / "pyproject.toml", checkout)
    tools.compile_bytecode(DEBIAN, root, checkout / "src")
    installed = root / "python/spacebox.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(
        f"Name: spacebox\nVersion: {metadata.version('spacebox')}\n"
    )
    (root / "dev").mkdir(exist_ok=True)

    images = ArtifactCache(CACHE / "images")
    recipes = Recipes(DEBIAN, images, progress=lambda asset, step: say(f"{asset}: {step}"))
    if platform.machine() != DEBIAN.arch.name:
        images.get(recipes.keys["seed"], _unpack_seed)
    for name in (*REQUIRED, *more_templates):
        folder = recipes.get(images, name)
        shutil.copytree(folder, root / "cache/images" / folder.name)


def _unpack_seed(folder):
    """Enough of `seed` for the contract, on a machine that can't run x86_64's install scripts."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch)
        basics = ["apt", "base-files", "coreutils", "dash"]
        DEBIAN.unpack([*basics, *templates.SEED_PACKAGES], root, say)
        (root / "etc/passwd").write_text("user:x:1000:1000::/tmp:/bin/bash\n")
        _, *arguments = squashfs_command(root, folder / templates.IMAGE)
        programs.run("mksquashfs", *arguments, "-all-root")
    templates.describe(folder, "seed, unpacked", user="user", env={"LANG": "C.UTF-8"})


def power_on(boot, disk):
    # One CPU: with two, the emulated host locks up now and then under a guest that has two.
    options = f"""
        -nodefaults -display none -no-reboot -serial stdio -M q35 -accel tcg -cpu EPYC,+svm,+npt
        -smp 1 -m 6G -drive if=virtio,format=raw,cache=unsafe,file={disk}
    """
    kernel_line = "console=ttyS0 loglevel=2 panic=-1 mitigations=off norandmaps tsc=reliable"
    # QEMU now and then loses an interrupt while a nested guest runs, and delivers it only with the
    # next one. A periodic tick makes sure that there is a next one.
    kernel_line += " nohz=off highres=off"
    argv = ["timeout", "--foreground", str(SECONDS), "qemu-system-x86_64", *options.split()]
    argv += ["-kernel", boot / "kernel", "-initrd", boot / "initrd", "-append", kernel_line]
    code = 1
    say("booting")
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as host:
        for raw in host.stdout:
            line = raw.decode(errors="replace").rstrip()
            if line.startswith(VERDICT):
                code = int(line.removeprefix(VERDICT))
            elif "TCG doesn't support" not in line:
                print(line, flush=True)
    return code
