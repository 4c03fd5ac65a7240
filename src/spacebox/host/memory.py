"""How much memory the host has."""

from pathlib import Path


def total_mib() -> int:
    return _meminfo("MemTotal")


def available_mib() -> int:
    return _meminfo("MemAvailable")


def _meminfo(field: str) -> int:
    return int(Path("/proc/meminfo").read_text().split(f"{field}:")[1].split()[0]) // 1024
