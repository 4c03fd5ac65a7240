"""What the QEMU and Firecracker drivers share: a VM's files, checkpoint format and limits.

A checkpoint is MEMORY, a base that it shares with others; PAGES, where the guest's memory differs
from that base; and DEVICES.
"""

import asyncio
import hashlib
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from spacebox.host import files, kernel_image, programs
from spacebox.host.isolation import cgroups, netns_helper
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import JAIL_RECORD
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.runtime.base import Drive, InstanceError, InstanceSpec, Layout
from spacebox.runtime.jailed import JailedInstance
from spacebox.runtime.microvm import pages

KVM = Path("/dev/kvm")
TUN = Path(netns_helper.TUN)

# The files in a VM's directory. Its jail has each under the same name, in /vm.
KERNEL_FILES, TOOLS = ("kernel", "initrd"), "tools"
MEMORY, PAGES, DEVICES = "memory", "pages", "devices"
# Scratch files for saving and loading a checkpoint.
STATE, DIRTY, MERGED = "state", "dirty", "merged"

LAYOUT = Layout(
    system=(*KERNEL_FILES, TOOLS),
    mounted=(TOOLS,),
    base=(MEMORY, DEVICES),
    shared=(MEMORY,),
    scratch=(JAIL_RECORD, DEVICES, STATE, DIRTY, MERGED),
    processes=JAIL_RECORD,
)

# Saved memory fits only the same devices at the same addresses. Change this when they change.
DEVICE_LAYOUT = "1"

# A fingerprint describes this VM, so that it leaves out all that differs between sandboxes.
BLANK_SPEC = InstanceSpec(
    name="",
    directory=Path(),
    shape=Shape(vcpu=0, memory_mib=0, disk_mib=0),
    image=Drive("template", Path()),
    disk=Drive("disk", Path(), writable=True),
)

_MAX_DEVICES_BYTES = 64 * MIB
# The VMM's own threads do the guest's I/O.
_IO_CPUS = 0.5


class MicroVm(JailedInstance, ABC):
    @property
    def kernel_release(self) -> str | None:
        return kernel_image.release_of(self.directory / KERNEL_FILES[0])

    async def checkpoint(self, shape: Shape, folder: Path) -> list[str]:
        size = shape.memory_mib * MIB
        changes = await self._capture(size)
        await asyncio.to_thread(write_checkpoint, self.directory, changes, size, folder)
        return [MEMORY, PAGES, DEVICES]

    async def save_base(self, disk: Drive, folder: Path) -> None:
        await self._write_base()
        saved = {name: self.directory / name for name in LAYOUT.base} | {disk.name: disk.file}
        for name, path in saved.items():
            files.link_or_copy(path, folder / name)
            os.chown(folder / name, os.geteuid(), os.getegid())  # The jail's user owned it.

    async def grow(self, spec: InstanceSpec, drive: Drive) -> None:
        await asyncio.to_thread(self._jail.allow_file_size, _largest_file(spec))
        await self._rescan(drive)

    def limit_vcpus(self, count: int) -> bool:
        return cgroups.limit_cpus(list(map(Path, self._jail.groups)), count + _IO_CPUS)

    @abstractmethod
    async def _rescan(self, drive: Drive) -> None:
        """Have the VMM take the drive's size from its file, and tell the guest."""

    @abstractmethod
    async def _capture(self, memory_bytes: int) -> pages.DirtyMemory:
        """Write the devices to STATE, and find all memory that may differ from MEMORY."""

    @abstractmethod
    async def _write_base(self) -> None:
        """Stop the VM permanently, and write MEMORY and DEVICES to its directory."""


def write_checkpoint(directory: Path, changes: pages.DirtyMemory, size: int, folder: Path) -> None:
    if not (base := directory / MEMORY).exists():  # It booted cold, so its base is all zeros.
        files.create_sparse(base, size)
        base.chmod(0o444)
    files.link_or_copy(base, folder / MEMORY)
    try:
        pages.pack(changes, base, folder / PAGES)
    except (ProcessLookupError, FileNotFoundError):  # The memory is read through /proc.
        raise InstanceError("the VM ended while its memory was being saved") from None
    with (directory / STATE).open("rb") as file:  # Copied, since the VMM can still write to it.
        state = file.read(_MAX_DEVICES_BYTES)
    if not 0 < len(state) < _MAX_DEVICES_BYTES:
        raise InstanceError("the VMM did not save the state of its devices")
    (folder / DEVICES).write_bytes(state)


def flatten(folder: Path) -> list[str]:
    """Merge a checkpoint's pages into a new base, which any number of VMs can share."""
    merged = folder / MERGED
    files.copy_sparse(folder / MEMORY, merged)
    pages.merge(folder / PAGES, merged)
    files.unlink(folder / MEMORY)
    merged.rename(folder / MEMORY)
    (folder / PAGES).unlink()
    (folder / PAGES).touch()
    return [MEMORY, PAGES, DEVICES]


def prepare(spec: InstanceSpec, system: Path, base: Path | None) -> None:
    for name in LAYOUT.system:
        files.link_or_copy(system / name, spec.directory / name)
    if base:
        for name in LAYOUT.base:
            files.link_or_copy(base / name, spec.directory / name)
        files.copy_sparse(base / spec.disk.name, spec.disk.file)
    else:
        format_disk(spec.disk.file, spec.shape.disk_mib)


def format_disk(path: Path, size_mib: int) -> None:
    """Make an empty ext4. It has as few written blocks as possible, since a create copies them.

    `sparse_super2` would save a few more, but the kernel can't grow a filesystem that has it.
    """
    files.create_sparse(path, size_mib * MIB)
    # Listed in full, because the host's mke2fs.conf may ask for more than the guest's kernel knows.
    features = "none,has_journal,extent,huge_file,flex_bg,uninit_bg,dir_nlink,extra_isize"
    features += ",sparse_super,large_file,filetype,dir_index,ext_attr"
    extended = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"
    programs.run(
        "mke2fs", "-qF", "-b4096", "-I256", "-i16384", "-m1", "-O", features, "-E", extended, path
    )
    # Tools such as `git clone` and `initdb` want a new volume to be empty.
    programs.run("debugfs", "-w", "-R", "rmdir lost+found", path)


def root_drives(spec: InstanceSpec) -> list[Drive]:
    """The drives that a guest boots from, in the order in which it expects them."""
    return [Drive(TOOLS, spec.directory / TOOLS), spec.image, spec.disk]


def mounts(spec: InstanceSpec, names: Iterable[str], *, writable: bool) -> dict[str, Path]:
    """The read-only or the writable mounts of a VM's jail: such drives, and the named files."""
    drives = [*root_drives(spec), *spec.extra_drives]
    found = {f"/vm/{drive.name}": drive.file for drive in drives if drive.writable == writable}
    return found | {f"/vm/{name}": spec.directory / name for name in names}


def create_empty(spec: InstanceSpec, *names: str) -> None:
    for name in names:
        (spec.directory / name).unlink(missing_ok=True)
        (spec.directory / name).touch(0o600)


def limits_for(spec: InstanceSpec, overhead_mib: int) -> JailLimits:
    shape = spec.shape
    # The host's page tables for the guest, and KVM's state for each vCPU, are charged to the VMM.
    kernel_mib = shape.memory_mib // 128 + 2 * shape.vcpu
    return JailLimits(
        cpus=shape.vcpu + _IO_CPUS,
        memory_bytes=(shape.memory_mib + overhead_mib + kernel_mib) * MIB,
        tasks=shape.vcpu + 256,
        file_bytes=_largest_file(spec),
    )


def _largest_file(spec: InstanceSpec) -> int:
    writable = (each.file for each in (spec.disk, *spec.extra_drives) if each.writable)
    return max(spec.shape.memory_mib * MIB, *(file.stat().st_size for file in writable))


def compatibility(runtime: str, version: str, accelerator: str, *, network: bool) -> dict[str, str]:
    cpu = hashlib.sha256(_cpu_model().encode()).hexdigest()[:16]
    return {
        "runtime": runtime,
        "VMM version": version,
        "architecture": platform.machine(),
        "accelerator": accelerator,
        "CPU model": cpu if accelerator == "kvm" else "emulated",
        "device layout": DEVICE_LAYOUT + (", with a network" if network else ", with no network"),
    }


def kernel_args(console: str, link: str, *, network: bool) -> list[str]:
    addresses = (netns_helper.GUEST_ADDRESS, netns_helper.NETMASK, netns_helper.GATEWAY_ADDRESS)
    return [
        f"console={console}",
        "loglevel=5",
        "printk.devkmsg=on",  # The agent logs there, and must not be rate-limited.
        "panic=-1",  # Reboot at once, which ends the VMM.
        "oops=panic",
        "cryptomgr.notests",
        f"spacebox_link={link}",
        f"spacebox_network={','.join(addresses) if network else 'none'}",
    ]


def host_cpu() -> str:
    """A snapshot taken on KVM holds the host's CPU features, and restores only where they match."""
    return platform.release() + _cpu_model("flags", "Features")


def _cpu_model(*more: str) -> str:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    wanted = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", *more)
    return "".join(line for line in first_cpu.splitlines() if line.startswith(wanted))
