"""All that differs between the two architectures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    name: str
    debian: str
    qemu_console: str
    firecracker_kernel_args: str
    qemu_package: str
    qemu_machine: str
    qemu_emulated_cpu: str
    qemu_kvm_cpu: str
    qemu_kernel_args: str


ARCHES = {
    "x86_64": Arch(
        name="x86_64",
        debian="amd64",
        qemu_console="ttyS0",
        # It has just enough of a keyboard controller to be reset by.
        firecracker_kernel_args="reboot=k i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce",
        qemu_package="qemu-system-x86",
        # The default firmware puts ACPI's tables where QEMU 10 loads the initrd.
        qemu_machine="microvm,acpi=on,rtc=on,firmware=qboot.rom",
        # The x86-64-v2 level that current wheels need, without AVX, which is slow to emulate.
        qemu_emulated_cpu="Westmere-v1,+rdrand",
        qemu_kvm_cpu="host,-vmx,-svm",  # No nested virtualisation.
        qemu_kernel_args="reboot=t",
    ),
    "aarch64": Arch(
        name="aarch64",
        debian="arm64",
        qemu_console="ttyAMA0",
        firecracker_kernel_args="swiotlb=noforce",
        qemu_package="qemu-system-arm",
        qemu_machine="virt,gic-version=max",
        qemu_emulated_cpu="cortex-a72",
        qemu_kvm_cpu="host",
        qemu_kernel_args="",
    ),
}
