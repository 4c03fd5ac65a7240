"""Takes the gateway's counts of credentials' uses to the audit trail.

They are kept apart from the sandboxes, so that they outlast a deletion, a move and a crash. Each
file is locked for as long as a gateway may write to it, and goes once its last totals are taken.
"""

import fcntl
import math
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from spacebox.gateway.records import usage_counters
from spacebox.model.audit import CredentialUse
from spacebox.model.errors import SpaceboxError
from spacebox.model.ids import new_uuid
from spacebox.util.tasks import periodic

log = structlog.get_logger()

Submit = Callable[[list[CredentialUse]], Awaitable[None]]

_EVERY_SECONDS = 5
_AT_ONCE = 200


class CredentialUsage:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._taken: set[CredentialUse] = set()

    def begin(self, organization_id: str, user_id: str) -> int:
        """A descriptor for the gateway, which takes the lock along."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        path = self._directory / f"{organization_id} {user_id} {new_uuid()}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    async def keep_handing_over(self, submit: Submit) -> None:
        await periodic(_EVERY_SECONDS, lambda: self.hand_over(submit), first=0)

    async def hand_over(self, submit: Submit) -> None:
        """Report the totals. Any that fail are kept for the next time."""
        try:
            uses, finished = self._read()
            news = [each for each in uses if each not in self._taken]
            for start in range(0, len(news), _AT_ONCE):
                await submit(news[start : start + _AT_ONCE])
            self._taken = set(uses)
            for path in finished:
                path.unlink(missing_ok=True)
        except (SpaceboxError, OSError) as error:
            log.warning("credentials' uses are not in the audit trail yet", why=str(error))

    def _read(self) -> tuple[list[CredentialUse], list[Path]]:
        """Not in a thread, which could find a file that `begin` has yet to lock."""
        uses, finished = [], []
        for path in self._directory.glob("* * *"):
            owner, user_id, name = path.name.split(" ", 2)
            with path.open("rb", buffering=0) as file:
                if _is_finished(file.fileno()):  # Asked first, so that these are its last totals.
                    finished.append(path)
                uses += [
                    CredentialUse(name, owner, user_id, *total)
                    for total in usage_counters.read(file.readall())
                    if math.isfinite(total.first_at + total.last_at)
                ]
        return uses, finished


def _is_finished(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
