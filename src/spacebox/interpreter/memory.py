"""Sees to it that running out of memory ends one kernel, and not the whole interpreter."""

from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _group() -> Path:
    return Path(
        "/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
    )


def spare_the_group() -> None:
    """The agent has a command's processes die together."""
    with suppress(OSError):
        (_group() / "memory.oom.group").write_text("0")


def offer_first(pid: int) -> None:
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("100")


def kills() -> int:
    try:
        return int((_group() / "memory.events").read_text().split("\noom_kill ")[1].split()[0])
    except OSError:
        return 0
