"""Keeps guests from filling the host's disk.

Their disks are sparse, and may add up to more than the host has. When it runs low, a guest that
goes on filling its disk is paused: it loses nothing, and the others and the database carry on.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from spacebox.model.errors import SpaceboxError
from spacebox.model.lifecycle import State
from spacebox.model.settings import Settings
from spacebox.model.values import MIB
from spacebox.node.residents import Residents
from spacebox.vmm.runtime import DISK

_EVERY_SECONDS = 0.5
_ALLOWANCE_BYTES = 16 * MIB


def is_low(directory: Path, settings: Settings) -> bool:
    return shutil.disk_usage(directory).free < settings.min_free_disk_mib * MIB


async def guard(directory: Path, residents: Residents, settings: Settings) -> None:
    used_when_low: dict[str, int] = {}
    while True:
        await asyncio.sleep(_EVERY_SECONDS)
        if not is_low(directory, settings):
            used_when_low.clear()
            continue
        for sandbox in [each for each in residents.values() if each.state is State.RUNNING]:
            with suppress(OSError, SpaceboxError):  # It was deleted or has failed meanwhile.
                used = (sandbox.directory / DISK).stat().st_blocks * 512
                if used > used_when_low.setdefault(sandbox.id, used) + _ALLOWANCE_BYTES:
                    del used_when_low[sandbox.id]
                    await sandbox.pause("it kept writing while the host's disk was nearly full")
