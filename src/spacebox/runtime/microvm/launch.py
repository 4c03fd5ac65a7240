"""What the drivers share in starting a VMM: its jail, its limits and the guest's kernel line."""

import asyncio
import hashlib
import platform
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from spacebox.host.isolation import netns_helper
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import Jail, Jailer, JailSpec
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.runtime.base import DEVICE_LAYOUT, VmError, VmSpec
from spacebox.util.redaction import CONSOLE_FOLLOWS

KVM = Path("/dev/kvm")
TUN = Path(netns_helper.TUN)
_TAIL_LINES = 30
_TAIL_CHARACTERS = 4000
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def limits_for(shape: Shape, overhead_mib: int) -> JailLimits:
    # The host's page tables for the guest, and KVM's state for each vCPU, are charged to the VMM.
    kernel_mib = shape.memory_mib // 128 + 2 * shape.vcpu
    return JailLimits(
        cpus=shape.vcpu + 0.5,  # The VMM's own threads do the guest's I/O.
        memory_bytes=(shape.memory_mib + overhead_mib + kernel_mib) * MIB,
        tasks=shape.vcpu + 256,
        file_bytes=max(shape.disk_mib, shape.memory_mib) * MIB,
    )


def in_jail(vm: VmSpec, names: Iterable[str]) -> dict[str, Path]:
    return {f"/vm/{name}": vm.directory / name for name in names}


def start_empty(vm: VmSpec, *names: str) -> None:
    for name in names:
        (vm.directory / name).unlink(missing_ok=True)
        (vm.directory / name).touch(0o600)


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
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    wanted = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", *more)
    return "".join(line for line in first.splitlines() if line.startswith(wanted))


def console_tail(jail: Jail) -> str:
    """The last lines of a destroyed jail's console, safe to print on a terminal."""
    lines = _UNPRINTABLE.sub("", jail.console_tail()).strip().splitlines()
    tail = "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]
    # A panic's first line says why, and a long trace can follow it.
    panics = [line[:200] for line in lines if "Kernel panic" in line]
    return tail if not panics or panics[-1] in tail else f"{panics[-1]}\n{tail}"


def with_console(problem: str, jail: Jail) -> str:
    tail = console_tail(jail)
    return f"{problem}{CONSOLE_FOLLOWS}{tail}" if tail else problem


@asynccontextmanager
async def launching(jailer: Jailer, spec: JailSpec) -> AsyncIterator[Jail]:
    """Start a jail, and destroy it again unless the body succeeds."""
    starting = asyncio.ensure_future(asyncio.to_thread(jailer.start, spec))
    try:
        yield await asyncio.shield(starting)
    except BaseException as error:
        await asyncio.wait([starting])
        if jail := Jail.find(spec.directory):
            await jail.destroy()
            if isinstance(error, VmError):
                raise VmError(with_console(error.message, jail)) from error
        raise
