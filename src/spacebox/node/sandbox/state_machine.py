"""The phases of a sandbox on its node, the table of transitions, and how they are stored.

Control's table (`model/sandbox/lifecycle.py`) says what was asked for. This one says what the
instance is doing, so it has phases that control never sees.
"""

import asyncio
import os
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

from spacebox.host.threads import in_launch_thread
from spacebox.model.sandbox.lifecycle import State, not_running
from spacebox.node.sandbox.state_file import Record
from spacebox.util.tasks import uninterrupted


class Phase(StrEnum):
    RUNNING = auto()
    PAUSED = auto()
    # The node paused it because the host's disk is full, and resumes it once there is space.
    WAITING_FOR_DISK = auto()
    # Its memory is being saved. Each of these names the phase to return to.
    CAPTURING_RUNNING = auto()
    CAPTURING_PAUSED = auto()
    CAPTURING_WAITING = auto()
    # Its saved memory is loaded, and is kept until the guest has answered.
    WAKING = auto()
    SUSPENDED = auto()
    STOPPED = auto()
    FAILED = auto()


class Event(StrEnum):
    BOOT = auto()
    PAUSE = auto()
    RESUME = auto()
    DISK_FULL = auto()
    CAPTURE = auto()
    SUSPEND = auto()
    WAKE = auto()
    # A capture or a wake has ended.
    FINISH = auto()
    # Saved memory that matches the disk is in place, as after a rollback or a failed wake.
    INSTALL_MEMORY = auto()
    STOP = auto()
    FAIL = auto()


_STEADY = (Phase.RUNNING, Phase.PAUSED, Phase.WAITING_FOR_DISK)
_CAPTURING = (Phase.CAPTURING_RUNNING, Phase.CAPTURING_PAUSED, Phase.CAPTURING_WAITING)
TRANSIENT = (*_CAPTURING, Phase.WAKING)
# The phases that have an instance, and those in which it is paused.
LIVE = (*_STEADY, *TRANSIENT)
PAUSED = (Phase.PAUSED, Phase.WAITING_FOR_DISK)

TRANSITIONS: dict[Event, dict[Phase, Phase]] = {
    Event.BOOT: {Phase.STOPPED: Phase.RUNNING, Phase.FAILED: Phase.RUNNING},
    Event.PAUSE: dict.fromkeys(_STEADY, Phase.PAUSED),
    Event.RESUME: dict.fromkeys(_STEADY, Phase.RUNNING),
    Event.DISK_FULL: {
        Phase.RUNNING: Phase.WAITING_FOR_DISK,
        Phase.WAKING: Phase.WAITING_FOR_DISK,
        Phase.CAPTURING_RUNNING: Phase.WAITING_FOR_DISK,
        Phase.CAPTURING_WAITING: Phase.WAITING_FOR_DISK,
        Phase.CAPTURING_PAUSED: Phase.PAUSED,
    },
    Event.CAPTURE: {
        Phase.RUNNING: Phase.CAPTURING_RUNNING,
        Phase.PAUSED: Phase.CAPTURING_PAUSED,
        Phase.WAITING_FOR_DISK: Phase.CAPTURING_WAITING,
    },
    Event.SUSPEND: dict.fromkeys(_CAPTURING, Phase.SUSPENDED),
    Event.WAKE: {Phase.SUSPENDED: Phase.WAKING},
    Event.FINISH: {
        Phase.CAPTURING_RUNNING: Phase.RUNNING,
        Phase.CAPTURING_PAUSED: Phase.PAUSED,
        Phase.CAPTURING_WAITING: Phase.WAITING_FOR_DISK,
        Phase.WAKING: Phase.RUNNING,
        **{phase: phase for phase in _STEADY},  # A full disk has ended it early.
    },
    Event.INSTALL_MEMORY: {phase: Phase.SUSPENDED for phase in Phase if phase not in LIVE},
    Event.STOP: dict.fromkeys(Phase, Phase.STOPPED),
    Event.FAIL: dict.fromkeys((*LIVE, Phase.FAILED), Phase.FAILED),
}

# The phase of a live sandbox. It holds the state to return to after a snapshot, and is kept on
# disk so that a restarted server can restore it. It needs no sync: no instance outlives its host.
_PHASE_FILE = "phase"
_PHASE_BYTES = 32
# A server of the first release that was killed during a snapshot left one of these instead.
_FIRST_RELEASE = {"should-run": Phase.CAPTURING_RUNNING, "should-pause": Phase.CAPTURING_PAUSED}
PHASE_FILES = (_PHASE_FILE, *_FIRST_RELEASE)


class StateMachine:
    """Holds one sandbox's phase and record, and is the only code that changes either."""

    def __init__(self, directory: Path, record: Record) -> None:
        self._directory = directory
        self._writing = asyncio.Lock()
        self.record = record
        self.phase = self._read_phase() if record.state == "live" else Phase(record.state)

    @property
    def state(self) -> State:
        """The phase in control's terms."""
        if self.phase not in LIVE:
            return State(self.phase)
        return State.PAUSED if self.after(Event.FINISH) in PAUSED else State.RUNNING

    def after(self, event: Event) -> Phase:
        """Return the phase that `event` leads to. Raises NotRunningError if there is none."""
        if self.phase not in TRANSITIONS[event]:
            raise not_running(self._directory.name, self.state, self.record.failure)
        return TRANSITIONS[event][self.phase]

    def apply(self, event: Event, failure: str | None = None) -> None:
        """Change phase at once. If that ends the instance, follow it with `save`."""
        phase = self.after(event)
        self._write_phase(phase)
        self.phase, self.record = phase, _in_phase(self.record, phase, failure)

    async def commit(self, event: Event, record: Record) -> None:
        """Change phase by writing `record`. If the write fails, nothing has changed."""
        phase = self.after(event)
        record = _in_phase(record, phase, None)

        async def write() -> None:
            async with self._writing:
                self._write_phase(phase)
                await in_launch_thread(record.write, self._directory)
                self.phase, self.record = phase, record

        await uninterrupted(write())

    async def save(self) -> None:
        """Write the record as it is when our turn comes, so that the last write is the newest."""
        async with self._writing:
            await uninterrupted(in_launch_thread(self.record.write, self._directory))

    def _read_phase(self) -> Phase:
        with suppress(FileNotFoundError, ValueError):
            return Phase((self._directory / _PHASE_FILE).read_text().strip())
        for name, phase in _FIRST_RELEASE.items():
            if (self._directory / name).exists():
                return phase
        return Phase.RUNNING

    def _write_phase(self, phase: Phase) -> None:
        """Overwrite the file in place, which works on a full disk."""
        if phase not in LIVE:
            return
        try:
            fd = os.open(self._directory / _PHASE_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
            with open(fd, "w") as file:
                file.write(phase.ljust(_PHASE_BYTES))
        except OSError:
            if phase in TRANSIENT:  # In any other phase, the next server can ask the instance.
                raise


def _in_phase(record: Record, phase: Phase, failure: str | None) -> Record:
    state = "live" if phase in LIVE else phase.value
    return record.model_copy(update={"state": state, "failure": failure})
