"""Pauses guests before their writes could fail, and resumes them when there is room again.

Their disks are sparse, and may add up to more than the host has. A paused guest loses nothing.
"""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spacebox.host.disk import space
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.spec import MIB
from spacebox.node.sandbox.hosted import HostedSandbox
from spacebox.node.sandbox.recovery import HostedSandboxes
from spacebox.node.sandbox.state_machine import Phase
from spacebox.node.storage.disk_full import ALLOWANCE_BYTES, has_paused_itself
from spacebox.node.storage.drives import DISK

_EVERY_SECONDS = 0.5
# This close to being low, the free space is read more often.
_NEAR_BYTES, _NEAR_SECONDS = 2048 * MIB, 0.05
# A disk may refuse writes and still report free space, so each pause that follows soon is longer.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 32
# A write that fails changes the file's time too. So an instance can have paused itself only if that
# time stands still, and it is queried at these intervals afterwards.
_ASKED_AFTER_SECONDS = (_EVERY_SECONDS / 2, 4, 32)


@dataclass
class _Watch:
    # The size of its disk and volumes when the host last had room.
    allowed_from: int | None = None
    written_ns: int = 0
    ask_at: tuple[float, ...] = ()
    resume_at: float = -math.inf
    pause_seconds: float = _SHORTEST_PAUSE_SECONDS
    busy: bool = False


async def guard(directory: Path, sandboxes: HostedSandboxes) -> None:
    watches: dict[str, _Watch] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(_NEAR_SECONDS)
            with suppress(OSError):  # A damaged disk must not end the server.
                await _until_due(directory)
                low, critical = space.is_low(directory), space.is_critical(directory)
                live = [each for each in sandboxes.values() if each.is_live]
                watches = {each.id: watches.get(each.id) or _Watch() for each in live}
                for sandbox in live:
                    if not (watch := watches[sandbox.id]).busy:
                        watch.busy = True  # One instance that is slow to answer holds up no other.
                        tasks.create_task(_check(sandbox, watch, low, critical))


async def _until_due(directory: Path) -> None:
    """Sleep until the next check, which comes sooner if a low disk goes on filling."""
    if (before := space.available(directory)) > _NEAR_BYTES:
        await asyncio.sleep(_EVERY_SECONDS)
        return
    was_critical = space.is_critical(directory)
    for _ in range(round(_EVERY_SECONDS / _NEAR_SECONDS)):
        await asyncio.sleep(_NEAR_SECONDS)
        is_filling = space.available(directory) < min(before - MIB, 0)
        if is_filling or (space.is_critical(directory) and not was_critical):
            return


async def _check(sandbox: HostedSandbox, watch: _Watch, low: bool, critical: bool) -> None:
    with suppress(OSError, SpaceboxError):  # It was deleted or has failed meanwhile.
        now = time.monotonic()
        if sandbox.phase is Phase.WAITING_FOR_DISK:
            watch.allowed_from = None
            if not low and now >= watch.resume_at:
                watch.pause_seconds = min(2 * watch.pause_seconds, _LONGEST_PAUSE_SECONDS)
                watch.resume_at = now + watch.pause_seconds
                await sandbox.resume_after_disk_full()
        elif sandbox.phase is Phase.RUNNING:
            if now > watch.resume_at:
                watch.pause_seconds = _SHORTEST_PAUSE_SECONDS
            if await _must_pause(sandbox, watch, low, critical):
                await sandbox.pause_for_disk()
    watch.busy = False


async def _must_pause(sandbox: HostedSandbox, watch: _Watch, low: bool, critical: bool) -> bool:
    instance, now = sandbox.instance, time.monotonic()
    disks = [(sandbox.directory / name).stat() for name in (DISK, *sandbox.record.mounts.writable)]
    size = sum(each.st_blocks for each in disks) * 512
    if not low or watch.allowed_from is None:
        watch.allowed_from = size
    if size > watch.allowed_from + ALLOWANCE_BYTES:
        return True
    if critical and not instance.pauses_when_disk_full:
        return True
    if (written_ns := max(each.st_mtime_ns for each in disks)) != watch.written_ns:
        watch.written_ns = written_ns
        watch.ask_at = tuple(now + seconds for seconds in _ASKED_AFTER_SECONDS)
    if not watch.ask_at or now < watch.ask_at[0]:
        return False
    watch.ask_at = watch.ask_at[1:]
    return await has_paused_itself(instance)
