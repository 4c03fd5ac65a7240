"""Freezes this home's VMs when its lease runs out, so that a sandbox never runs in two places.

VMs outlive the node's process, so this is a process of its own. Freezing loses nothing: if the
node is let in again, those that are still its own carry on.
"""

import fcntl
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.host.processes import ProcessId, boot_id, spawn_detached
from spacebox.runtime import drivers

_CHECK_SECONDS = 0.25
_LEASE_BYTES = 80
_START = "import sys; sys.path.insert(0, sys.argv[1]); from {} import watch; watch(sys.argv[2])"


def clock() -> float:
    """Return a monotonic time that goes on while the host sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass
class Fence:
    paths: Paths
    _watcher: ProcessId | None = None

    @property
    def deadline(self) -> float:
        with suppress(FileNotFoundError, ValueError):
            boot, deadline = (self.paths.home / "lease").read_text().split()
            return float(deadline) if boot == boot_id() else 0
        return 0

    def extend(self, deadline: float) -> None:
        """Thaws what was frozen."""
        with files.locked(self.paths.home / "lease.lock"):
            had_lapsed, text = self.deadline <= clock(), f"{boot_id()} {deadline}"
            # In place, so that a full disk does not cost the node its lease.
            with open(
                os.open(self.paths.home / "lease", os.O_WRONLY | os.O_CREAT, 0o600), "w"
            ) as file:
                file.write(text.ljust(_LEASE_BYTES))
            if had_lapsed and deadline > clock():
                self._set_frozen(False)
        self._keep_watched()

    def enforce(self) -> bool:
        """Returns whether there is any VM."""
        with files.locked(self.paths.home / "lease.lock"):
            return self.deadline > clock() or self._set_frozen(True)

    def _set_frozen(self, frozen: bool) -> bool:
        found = [each.set_frozen(frozen) for each in drivers.find_all(self.paths.sandboxes)]
        return any(found)

    def _keep_watched(self) -> None:
        if self._watcher:
            with suppress(ChildProcessError):
                os.waitpid(self._watcher.pid, os.WNOHANG)
        with suppress(BlockingIOError), (self.paths.home / "fence.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            root = str(Path(__file__).parents[3])
            argv = [sys.executable, "-c", _START.format(__name__), root, str(self.paths.home)]
            with open(os.devnull, "r+b") as null:  # It inherits the lock, and holds it for life.
                fds = dict.fromkeys(range(3), null.fileno()) | {3: lock.fileno()}
                self._watcher = spawn_detached(argv, fds)


def watch(home: str) -> None:
    """Enforce the lease until it has lapsed and there is neither an instance nor a node."""
    fence = Fence(Paths(Path(home), Path(home)))
    while fence.enforce() or _node_runs(fence.paths):
        time.sleep(_CHECK_SECONDS)


def _node_runs(paths: Paths) -> bool:
    try:
        with files.locked(paths.home / "member.lock", wait=False):
            return False
    except BlockingIOError:
        return True
