"""The guest's kernel, its modules, and the initrd that finds the agent."""

import gzip
import hashlib
import lzma
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from spacebox.host import kernel_image, programs
from spacebox.images.debian import Debian, Progress
from spacebox.model.errors import HostError

KERNEL, INITRD = "kernel", "initrd"
# Holds `busybox`, and `lib/modules/RELEASE`. They go on the tools drive.
MODULES_TAR = "modules.tar"

# The initrd loads these. The guest loads any other when it is first needed.
MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio-rng",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
    "squashfs",
    "overlay",
)

# A disk's role is its serial number, or where the VMM can't set one, its place in the order.
INIT = """#!/bin/busybox sh
set -e
export PATH=/bin
busybox mount -t devtmpfs dev /dev
exec < /dev/null > /dev/kmsg 2>&1
busybox mount -t sysfs sys /sys
for module in /modules/*; do [ ! -f "$module" ] || busybox insmod "$module"; done
export spacebox_tools=/dev/vda spacebox_template=/dev/vdb spacebox_disk=/dev/vdc
for device in /sys/block/vd?; do
    read -r role < $device/serial || true
    case $role in tools | template | disk) export spacebox_$role=/dev/${device##*/}; esac
done
busybox umount /sys
busybox mount -t squashfs -o ro $spacebox_tools /tools
busybox mount --move /dev /tools/dev
# The agent reuses large buffers, rather than fault in new ones for each frame.
export MALLOC_MMAP_THRESHOLD_=4194304 MALLOC_TRIM_THRESHOLD_=8388608
exec busybox switch_root /tools /usr/bin/python3 -I -S -B -X utf8 /agent/start.py
"""

_DIRECTORIES = ("bin", "dev", "modules", "sys", "tools")
_MODULE_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda data: programs.run("zstd", "-dc", stdin=data),
}


@dataclass(frozen=True)
class OwnKernel:
    """An operator's kernel, in place of Debian's."""

    image: Path
    # Its folder under /lib/modules, unless all that it needs is built in.
    modules: Path | None

    def fingerprint(self) -> str:
        if not self.image.is_file():
            raise HostError(f"guest_kernel names no file: {self.image}")
        if self.modules and not (self.modules / "modules.builtin").is_file():
            raise HostError(
                f"guest_kernel_modules must name a folder such as /lib/modules/RELEASE, and "
                f"{self.modules} has no modules.builtin"
            )
        digest = hashlib.sha256(self.image.read_bytes())
        for module in sorted(self.modules.rglob("*.ko*")) if self.modules else ():
            digest.update(module.read_bytes())
        return digest.hexdigest()


def build(
    debian: Debian,
    folder: Path,
    progress: Progress,
    boot_modules: Sequence[str] = MODULES,
    init: str = INIT,
    own: OwnKernel | None = None,
) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (root := Path(scratch, "packages")).mkdir()
        packages = [] if own else [f"linux-image-cloud-{debian.arch.debian}"]
        debian.unpack([*packages, "busybox-static"], root, progress)
        image = own.image if own else next(root.glob("boot/vmlinuz-*"))
        (folder / KERNEL).write_bytes(kernel_image.bootable(image.read_bytes()))
        if (release := kernel_image.release_of(folder / KERNEL)) is None:
            raise HostError(f"{image} is not a Linux kernel: give a vmlinux, bzImage or Image")

        progress("indexing the modules")
        (modules := Path(scratch, "drive/lib/modules", release)).mkdir(parents=True)
        if source := own.modules if own else root / "lib/modules" / release:
            _install_modules(source, modules, release)
        programs.run("depmod", "--basedir", drive := Path(scratch, "drive"), release)
        busybox = next(path for path in root.glob("**/bin/busybox") if path.is_file())
        shutil.copy(busybox, drive)
        programs.run("tar", "-cf", folder / MODULES_TAR, "--mode=a+rX", "-C", drive, ".")

        entries = {
            **dict.fromkeys(_DIRECTORIES, (stat.S_IFDIR | 0o755, b"")),
            "init": (stat.S_IFREG | 0o755, init.encode()),
            "bin/busybox": (stat.S_IFREG | 0o755, busybox.read_bytes()),
        }
        for order, (name, code) in enumerate(_in_load_order(modules, boot_modules).items()):
            entries[f"modules/{order:02}-{name}.ko"] = (stat.S_IFREG | 0o644, code)
        (folder / INITRD).write_bytes(_cpio(entries))


def _install_modules(source: Path, target: Path, release: str) -> None:
    """Copy them uncompressed, so that any image's `modprobe` can load them."""
    for listing in source.glob("modules.*"):
        shutil.copyfile(listing, target / listing.name)
    for module in source.rglob("*.ko*"):
        code, path = module.read_bytes(), target / module.relative_to(source)
        if decompress := _MODULE_DECOMPRESSORS.get(module.suffix):
            code, path = decompress(code), path.with_suffix("")
        if f"vermagic={release} ".encode() not in code:
            raise HostError(f"the module {module} was not built for the kernel {release}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code)


def _in_load_order(modules: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """Each module after those that it needs. One that is not found is built in."""
    paths = {path.stem.replace("-", "_"): path for path in modules.rglob("*.ko")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        name = name.replace("-", "_")
        if name in ordered or name not in paths:
            return
        code = paths[name].read_bytes()
        for needs in re.findall(rb"\0depends=([^\0]+)", code):
            for needed in needs.decode().split(","):
                add(needed)
        ordered[name] = code

    for name in wanted:
        add(name)
    return ordered


def _cpio(entries: dict[str, tuple[int, bytes]]) -> bytes:
    archive = bytearray()
    for inode, (name, (mode, data)) in enumerate((entries | {"TRAILER!!!": (0, b"")}).items(), 1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (f"070701{''.join(f'{n:08X}' for n in fields)}{name}\0".encode(), data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
