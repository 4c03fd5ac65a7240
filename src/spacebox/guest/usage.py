"""How much of its CPU, memory and disk the guest is using."""

import os

from .requests import Request


class UsageReporter:
    def __init__(self) -> None:
        self._busy = self._total = 0

    def report(self, request: Request) -> None:
        """Reply with the current usage. CPU use is the average since the last report."""
        with open("/proc/stat", "rb") as file:
            ticks = [int(each) for each in file.readline().split()[1:9]]
        busy, total = sum(ticks) - ticks[3] - ticks[4], sum(ticks)
        share = (busy - self._busy) / max(total - self._total, 1)
        self._busy, self._total = busy, total
        with open("/proc/meminfo", "rb") as file:
            memory = {row[0]: int(row[1]) * 1024 for row in map(bytes.split, file)}
        disk = os.statvfs("/")
        request.reply(
            {
                "cpu_percent": round(100 * min(max(share, 0), 1), 2),
                "memory_total": memory[b"MemTotal:"],
                "memory_used": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
                "memory_cached": memory[b"Cached:"],
                "disk_total": disk.f_blocks * disk.f_frsize,
                "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            }
        )
