"""How long a sandbox's commands have run, by the host's clock."""

import time

_MAX_REMEMBERED = 4096


class CommandClock:
    """A clock that runs only while the instance does, as the guest's own clock does."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._running_since: float | None = None
        self._starts: dict[str, float] = {}

    def set_running(self, running: bool) -> None:
        self._seconds = self._now()
        self._running_since = time.monotonic() if running else None

    def note_start(self, process_id: str, seconds_ago: float = 0) -> None:
        """Record a command's start. Only the first counts, so a guest can't restart its time."""
        self._starts.setdefault(process_id, self._now() - seconds_ago)
        if len(self._starts) > _MAX_REMEMBERED:
            del self._starts[next(iter(self._starts))]

    def seconds_run(self, process_id: str) -> float:
        self.note_start(process_id)
        return self._now() - self._starts[process_id]

    def forget_starts(self) -> None:
        """Forget all starts, since the guest may come back from another snapshot."""
        self._starts.clear()

    def _now(self) -> float:
        since = self._running_since
        return self._seconds + (0 if since is None else time.monotonic() - since)
