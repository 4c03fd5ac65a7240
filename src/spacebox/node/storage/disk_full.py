"""Detects that a full disk has stalled a guest, so that nothing waits for it for ever."""

import asyncio
import itertools
from contextlib import suppress
from typing import NoReturn

from spacebox.host.disk import space
from spacebox.model.sandbox.spec import MIB
from spacebox.node.storage.drives import written_bytes
from spacebox.runtime.base import Instance, InstanceError
from spacebox.util.tasks import with_timeout

# What a guest may still write once the host's disk is low.
ALLOWANCE_BYTES = 16 * MIB
_QUERY_TIMEOUT_SECONDS = 5
# While the disk has space, the instance is queried only once in this many checks.
_CHECK_SECONDS, _CHECKS_PER_QUERY = 0.1, 50


async def has_paused_itself(instance: Instance) -> bool:
    with suppress(InstanceError, TimeoutError):
        return await with_timeout(instance.is_blocked_on_disk(), _QUERY_TIMEOUT_SECONDS)
    return False


async def raise_when_disk_full(instance: Instance) -> NoReturn:
    """Raise CapacityError once the guest can't go on, or must not, for lack of disk space."""
    directory = instance.directory
    allowed = written_bytes(directory) + ALLOWANCE_BYTES
    for count in itertools.count(1):
        await asyncio.sleep(_CHECK_SECONDS)
        critical = space.is_critical(directory)
        if critical and (written_bytes(directory) > allowed or not instance.pauses_when_disk_full):
            break
        if (critical or count % _CHECKS_PER_QUERY == 0) and await has_paused_itself(instance):
            break
    raise space.disk_full_error("the sandbox's writes")
