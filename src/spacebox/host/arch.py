"""All that differs between the two architectures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    name: str
    debian: str
    qemu_package: str


ARCHES = {
    "x86_64": Arch(name="x86_64", debian="amd64", qemu_package="qemu-system-x86"),
    "aarch64": Arch(name="aarch64", debian="arm64", qemu_package="qemu-system-arm"),
}
