"""Checks the host settings that Firecracker's production guide recommends for shared hosts."""

from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    detail: str
    fix: str | None = None


def inspect(root: Path = Path("/")) -> list[Finding]:
    """Report on SMT, KSM and swap. A finding that has a `fix` is a weakness."""

    def read(path: str) -> str:
        try:
            return (root / path).read_text().strip()
        except OSError:  # The kernel was built without the feature.
            return ""

    smt, ksm, swap = Finding("smt", "off"), Finding("ksm", "off"), Finding("swap", "none")
    if read("sys/devices/system/cpu/smt/active") == "1":
        detail = "on: guests on sibling threads can observe each other"
        smt = Finding("smt", detail, "boot the host with nosmt")
    if read("sys/kernel/mm/ksm/run") == "1":
        detail = "on: merged pages can reveal what another guest holds"
        ksm = Finding("ksm", detail, "echo 2 | sudo tee /sys/kernel/mm/ksm/run")
    if len(read("proc/swaps").splitlines()) > 1:
        detail = "in use: a guest's memory may be left on the host's disk"
        swap = Finding("swap", detail, "sudo swapoff -a, or encrypt the swap")
    return [smt, ksm, swap]
