"""All that differs between the two architectures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    name: str
    debian: str
    serial_console: str
    qemu_package: str
    qemu_machine: str
    qemu_emulated_cpu: str
    qemu_kvm_cpu: str
    qemu_kernel_args: str


ARCHES = {
    "x86_64": Arch(
        name="x86_64",
        debian="amd64",
        serial_console="ttyS0",
        qemu_package="qemu-system-x86",
        qemu_machine="microvm,acpi=on,rtc=on",
        # The x86-64-v2 level that current wheels need, without AVX, which is slow to emulate.
        qemu_emulated_cpu="Westmere-v1,+rdrand",
        qemu_kvm_cpu="host,-vmx,-svm",  # No nested virtualisation.
        qemu_kernel_args="reboot=t",
    ),
    "aarch64": Arch(
        name="aarch64",
        debian="arm64",
        serial_console="ttyAMA0",
        qemu_package="qemu-system-arm",
        qemu_machine="virt,gic-version=max",
        qemu_emulated_cpu="cortex-a72",
        qemu_kvm_cpu="host",
        qemu_kernel_args="",
    ),
}
