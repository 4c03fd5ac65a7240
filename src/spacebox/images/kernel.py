"""Debian's cloud kernel in the form that VMMs boot, and the initrd that finds the agent."""

import lzma
import re
import stat
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from spacebox.host import programs
from spacebox.images.debian import Debian, Progress
from spacebox.model.errors import HostError

MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio-rng",
    "virtio_net",
    "vmw_vsock_virtio_transport",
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
for module in /modules/*; do busybox insmod "$module"; done
export spacebox_tools=/dev/vda spacebox_template=/dev/vdb spacebox_disk=/dev/vdc
export spacebox_dataset0=/dev/vdd spacebox_dataset1=/dev/vde
export spacebox_dataset2=/dev/vdf spacebox_dataset3=/dev/vdg
for device in /sys/block/vd?; do
    read -r role < $device/serial || true
    case $role in tools | template | disk | dataset?) export spacebox_$role=/dev/${device##*/}; esac
done
busybox umount /sys
busybox mount -t squashfs -o ro $spacebox_tools /tools
busybox mount --move /dev /tools/dev
# The agent reuses large buffers, rather than fault in new ones for each frame.
export MALLOC_MMAP_THRESHOLD_=4194304 MALLOC_TRIM_THRESHOLD_=8388608
exec busybox switch_root /tools /usr/bin/python3 -I -S -B -X utf8 /agent/start.py
"""

_DIRECTORIES = ("bin", "dev", "modules", "sys", "tools")
_DECOMPRESSORS = {b"\x02\x21\x4c\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}


def build(
    debian: Debian,
    folder: Path,
    progress: Progress,
    modules: Sequence[str] = MODULES,
    init: str = INIT,
) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch)
        debian.unpack([f"linux-image-cloud-{debian.arch.debian}", "busybox-static"], root, progress)
        (folder / "kernel").write_bytes(bootable(next(root.glob("boot/vmlinuz-*")).read_bytes()))
        busybox = next(path for path in root.glob("**/bin/busybox") if path.is_file())
        entries = {
            **dict.fromkeys(_DIRECTORIES, (stat.S_IFDIR | 0o755, b"")),
            "init": (stat.S_IFREG | 0o755, init.encode()),
            "bin/busybox": (stat.S_IFREG | 0o755, busybox.read_bytes()),
        }
        for order, (name, code) in enumerate(_modules(root, modules).items()):
            entries[f"modules/{order:02}-{name}.ko"] = (stat.S_IFREG | 0o644, code)
        (folder / "initrd").write_bytes(_cpio(entries))


def bootable(image: bytes) -> bytes:
    """The ELF inside an x86 bzImage, which skips a slow self-extraction. Arm's image as it is."""
    if image[0x202:0x206] != b"HdrS":
        return image
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    payload = image[start : start + length - 4]  # The last four bytes are the unpacked size.
    if payload[:4] not in _DECOMPRESSORS:
        raise HostError("the kernel is compressed with something other than lz4, zstd or xz")
    return programs.run(_DECOMPRESSORS[payload[:4]], "-dc", stdin=payload)


def _modules(root: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """Each module after those that it needs. One that is not found is built in."""
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in root.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        name = name.replace("-", "_")
        if name in ordered or name not in paths:
            return
        code = paths[name].read_bytes()
        if paths[name].suffix == ".xz":
            code = lzma.decompress(code)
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
