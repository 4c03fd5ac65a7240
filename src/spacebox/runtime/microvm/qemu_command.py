"""QEMU's command line."""

import functools
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from spacebox.host.arch import Arch
from spacebox.host.isolation import netns_helper
from spacebox.model.sandbox.spec import MIB, Accelerator, Shape
from spacebox.runtime.base import DISK
from spacebox.runtime.microvm import launch

MONITOR_FD = 3
AGENT_FD = 4
DEVICES_FD = 5
MEMORY_FD = 6
TRANSLATION_CACHE_MIB = 128
# Not `enospc`, which would pass on the errors of a quota or a failing disk.
STOP_AT_WRITE_ERROR = "werror=stop"
_READ_ONLY = "werror=report,read-only=on"


@dataclass(frozen=True)
class QemuCommand:
    binary: Path
    arch: Arch
    accelerator: Accelerator
    disk_mib_per_second: int
    disk_iops: int
    network: bool

    def argv(self, shape: Shape, memory_backend: str, datasets: Sequence[str] = ()) -> list[str]:
        emulated = self.accelerator == "tcg"
        options = [
            ("-machine", f"{self.arch.qemu_machine},memory-backend=ram"),
            ("-accel", f"tcg,tb-size={TRANSLATION_CACHE_MIB}" if emulated else "kvm"),
            ("-cpu", self.arch.qemu_emulated_cpu if emulated else self.arch.qemu_kvm_cpu),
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
        for name in ("tools", "template", DISK):
            options += self._drive(name)
        options.append(("-device", "virtio-serial-device,max_ports=2"))
        options.append(("-device", "virtserialport,chardev=agent"))
        if self.network:
            options.append(
                ("-netdev", f"tap,id=net,ifname={netns_helper.TAP},script=no,downscript=no")
            )
            card = f"virtio-net-device,netdev=net,mac={netns_helper.GUEST_MAC},guest_announce=off"
            options.append(("-device", card))
        for name in datasets:
            options += self._drive(name)
        flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
        return [str(self.binary), *flags, *(word for option in options for word in option)]

    def _drive(self, name: str) -> list[tuple[str, str]]:
        drive = f"id={name},file=/vm/{name},format=raw,if=none,file.locking=off"
        access = f"{STOP_AT_WRITE_ERROR},discard=unmap" if name == DISK else _READ_ONLY
        throttle = f"throttling.bps-total={self.disk_mib_per_second * MIB}"
        throttle += f",throttling.iops-total={self.disk_iops},throttling.group=disks"
        return [
            ("-drive", f"{drive},{access},{throttle}"),
            ("-device", f"virtio-blk-device,drive={name},serial={name}"),
        ]

    def kernel_args(self) -> list[str]:
        args = [
            *launch.kernel_args(self.arch.qemu_console, "serial", network=self.network),
            *self.arch.qemu_kernel_args.split(),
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
