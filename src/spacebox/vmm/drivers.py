"""The runtimes that a host might have, best first."""

import os
from collections.abc import Callable, Iterator

from spacebox.host.jail import Jail, Jailer
from spacebox.model.arch import Arch
from spacebox.model.settings import Settings
from spacebox.vmm import launch, qemu
from spacebox.vmm.runtime import Machine, Runtime

_MACHINES: dict[str, Callable[[Jail], Machine]] = {qemu.NAME: qemu.QemuMachine}


def adopt(runtime_name: str, jail: Jail) -> Machine:
    """The VM that an earlier server started, perhaps with another runtime than ours."""
    return _MACHINES[runtime_name](jail)


def kvm_obstacle() -> str | None:
    """Why KVM is not even worth a trial boot."""
    if not launch.KVM.exists():
        return f"{launch.KVM} does not exist"
    if not os.access(launch.KVM, os.R_OK | os.W_OK):
        return f"this user may not open {launch.KVM}; join its group (usually kvm) and log in again"
    return None


def accelerated(arch: Arch, jailer: Jailer, settings: Settings) -> Iterator[Runtime]:
    yield qemu.Qemu(arch, "kvm", jailer, settings)


def emulated(arch: Arch, jailer: Jailer, settings: Settings) -> Runtime:
    return qemu.Qemu(arch, "tcg", jailer, settings)
