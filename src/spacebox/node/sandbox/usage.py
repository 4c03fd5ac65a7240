"""What a VM uses, as the host sees it. Nothing here is the guest's word."""

import os
from contextlib import suppress
from pathlib import Path

from spacebox.host.isolation import netns_helper
from spacebox.host.isolation.jail import Jail
from spacebox.model.errors import UnavailableError
from spacebox.model.sandbox.spec import ResourceUsage

_MICROSECONDS_PER_TICK = 1_000_000 // os.sysconf("SC_CLK_TCK")


def of(jail: Jail) -> ResourceUsage:
    try:
        if (program := jail.program) is None:
            raise ProcessLookupError
        proc = Path(f"/proc/{program.pid}")
        stat = (proc / "stat").read_bytes().rpartition(b")")[2].split()
        tap = (proc / "net/dev").read_text().partition(f"{netns_helper.TAP}:")[2].split() or [
            "0"
        ] * 9
    except OSError:
        raise UnavailableError("the VM has just ended") from None
    quota, period = _limit(jail, "cpu.cfs_quota_us"), _limit(jail, "cpu.cfs_period_us")
    memory, tasks = _limit(jail, "memory.max", "memory.limit_in_bytes"), _limit(jail, "pids.max")
    return ResourceUsage(
        cpu_max=_limit(jail, "cpu.max") or (f"{quota} {period}" if quota else "max"),
        cpu_usage_usec=(int(stat[11]) + int(stat[12])) * _MICROSECONDS_PER_TICK,
        memory_max=int(memory or 0),
        memory_current=int(stat[21]) * os.sysconf("SC_PAGE_SIZE"),
        pids_max=int(tasks or 0),
        pids_current=int(stat[17]),
        network_tx_bytes=int(tap[0]),
        network_rx_bytes=int(tap[8]),
    )


def _limit(jail: Jail, *names: str) -> str | None:
    for path in (Path(group, name) for group in jail.groups for name in names):
        with suppress(OSError):
            return path.read_text().strip()
    return None
