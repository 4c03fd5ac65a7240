"""QEMU's command line."""

import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from spacebox.host.arch import Arch
from spacebox.host.isolation import netns_helper
from spacebox.model.sandbox.spec import MIB, Accelerator
from spacebox.runtime.base import Drive, InstanceSpec
from spacebox.runtime.microvm import vm

MONITOR_FD = 3
AGENT_FD = 4
DEVICES_FD = 5
MEMORY_FD = 6
TRANSLATION_CACHE_MIB = 128
# Not `enospc`, which would pass on the errors of a quota or a failing disk.
STOP_AT_WRITE_ERROR = "werror=stop"
_READ_ONLY = "werror=report,read-only=on"


@dataclass(frozen=True, kw_only=True)
class _Board:
    machine: str
    console: str
    emulated_cpu: str
    kvm_cpu: str
    kernel_args: tuple[str, ...] = ()


_BOARDS = {
    "x86_64": _Board(
        # The default firmware puts ACPI's tables where QEMU 10 loads the initrd.
        machine="microvm,acpi=on,rtc=on,firmware=qboot.rom",
        console="ttyS0",
        # The x86-64-v2 level that current wheels need, without AVX, which is slow to emulate.
        emulated_cpu="Westmere-v1,+rdrand",
        kvm_cpu="host,-vmx,-svm",  # No nested virtualisation.
        kernel_args=("reboot=t",),
    ),
    "aarch64": _Board(
        machine="virt,gic-version=max", console="ttyAMA0", emulated_cpu="cortex-a72", kvm_cpu="host"
    ),
}


@dataclass(frozen=True, kw_only=True)
class QemuCommand:
    binary: Path
    arch: Arch
    accelerator: Accelerator
    disk_mib_per_second: int
    disk_iops: int
    network: bool

    def argv(self, spec: InstanceSpec, memory_backend: str) -> list[str]:
        board, shape = _BOARDS[self.arch.name], spec.shape
        emulated = self.accelerator == "tcg"
        options = [
            ("-machine", f"{board.machine},memory-backend=ram"),
            ("-accel", f"tcg,tb-size={TRANSLATION_CACHE_MIB}" if emulated else "kvm"),
            ("-cpu", board.emulated_cpu if emulated else board.kvm_cpu),
            ("-smp", str(shape.vcpu)),
            ("-m", f"{shape.memory_mib}M"),
            ("-object", f"{memory_backend},id=ram,size={shape.memory_mib}M,merge=off,dump=off"),
            ("-kernel", "/vm/kernel"),
            ("-initrd", "/vm/initrd"),
            ("-append", " ".join(self.kernel_args())),
            ("-global", "virtio-mmio.force-legacy=false"),
            ("-display", "none"),
            ("-chardev", "stdio,id=console,signal=off"),
            ("-serial", "chardev:console"),
            ("-chardev", f"socket,id=monitor,fd={MONITOR_FD},server=on,wait=off"),
            ("-mon", "monitor,mode=control"),
            ("-chardev", f"socket,id=agent,fd={AGENT_FD},server=on,wait=off"),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ]
        for drive in vm.root_drives(spec):
            options += self._drive(drive)
        options.append(("-device", "virtio-serial-device,max_ports=2"))
        options.append(("-device", "virtserialport,chardev=agent"))
        if self.network:
            options.append(
                ("-netdev", f"tap,id=net,ifname={netns_helper.TAP},script=no,downscript=no")
            )
            card = f"virtio-net-device,netdev=net,mac={netns_helper.GUEST_MAC},guest_announce=off"
            options.append(("-device", card))
        for drive in spec.extra_drives:
            options += self._drive(drive)
        flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
        return [str(self.binary), *flags, *(word for option in options for word in option)]

    def _drive(self, drive: Drive) -> list[tuple[str, str]]:
        name = drive.name
        source = f"id={name},file=/vm/{name},format=raw,if=none,file.locking=off"
        access = f"{STOP_AT_WRITE_ERROR},discard=unmap" if drive.writable else _READ_ONLY
        throttle = f"throttling.bps-total={self.disk_mib_per_second * MIB}"
        throttle += f",throttling.iops-total={self.disk_iops},throttling.group=disks"
        return [
            ("-drive", f"{source},{access},{throttle}"),
            ("-device", f"virtio-blk-device,drive={name},serial={name}"),
        ]

    def kernel_args(self) -> list[str]:
        board = _BOARDS[self.arch.name]
        args = [
            *vm.kernel_args(board.console, "serial", network=self.network),
            *board.kernel_args,
        ]
        if self.accelerator == "tcg":
            # Code at a new address is translated again, which triples the cost of each exec. And
            # an emulated CPU does not speculate.
            args += ["norandmaps", "mitigations=off", "tsc=reliable"]
            if self.arch.name == platform.machine() and (khz := _host_tsc_khz()):
                args.append(f"tsc_early_khz={khz}")
        return args


@functools.cache
def _host_tsc_khz() -> int | None:
    """An emulated x86 reads the host's counter, and its own calibration fails on a busy host."""
    match = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(match[1]) * 500) if match else None
