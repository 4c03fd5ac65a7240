"""What happens to a sandbox unasked, and when. Durations and times are in seconds."""

from dataclasses import dataclass
from typing import Literal

from spacebox.model.sandbox.lifecycle import Action, State

Condition = Literal["access_idle", "command_idle", "guest_activity"]
# A new command is an access too.
Use = Literal["access", "command"]
# Why a sandbox is not running. A "timer" is its idle policy or its lifetime. A "shutdown" is
# `spacebox down`, an upgrade or a lost node. A "crash" is its VM's or its host's.
HaltedBy = Literal["user", "timer", "shutdown", "crash"]

_APPLIES_TO = {
    Action.PAUSE: (State.RUNNING,),
    Action.SUSPEND: (State.RUNNING, State.PAUSED),
    Action.STOP: (State.RUNNING, State.PAUSED, State.SUSPENDED),
    Action.DELETE: (State.RUNNING, State.PAUSED, State.SUSPENDED, State.STOPPED, State.FAILED),
}


@dataclass(frozen=True)
class IdleStage:
    condition: Condition
    after: float
    action: Action


@dataclass(frozen=True)
class IdlePolicy:
    stages: tuple[IdleStage, ...] = ()
    wake_on: tuple[Use, ...] = ()
    # How long the guest's own activity may put the stages off, beyond the last use.
    guest_extension: float | None = None
    # Whether an empty `wake_on` was asked for, or is only the default.
    wake_chosen: bool = False

    @property
    def has_wake_policy(self) -> bool:
        return bool(self.wake_on) or self.wake_chosen

    @property
    def timeout(self) -> IdleStage | None:
        """Its one stage, if it is as simple as `idle_timeout` can say."""
        match self.stages:
            case [IdleStage("access_idle", _, Action.SUSPEND | Action.DELETE) as only]:
                return only
        return None

    def wakes_for(self, use: Use) -> bool:
        return use in self.wake_on or "access" in self.wake_on


@dataclass(frozen=True)
class SnapshotSchedule:
    interval: float
    keep: int


@dataclass(frozen=True)
class Lifetime:
    idle: IdlePolicy = IdlePolicy()
    # Counted from each start of a VM, however busy it is.
    max_lifetime: float | None = None
    max_lifetime_action: Action = Action.SUSPEND
    suspended_expiry: float | None = None
    snapshots: SnapshotSchedule | None = None
    # A time that takes the place of `max_lifetime`, for the run in which it was set.
    until: float | None = None

    def end(self, clocks: "Clocks") -> float | None:
        if self.until and self.until >= clocks.woke:
            return self.until
        return clocks.woke + self.max_lifetime if self.max_lifetime else None


@dataclass(frozen=True)
class Clocks:
    """When each thing last happened."""

    accessed: float
    commanded: float
    guest_active: float
    woke: float
    slept: float
    snapshotted: float


def idle_deadline(policy: IdlePolicy, stage: IdleStage, clocks: Clocks) -> float:
    used = clocks.commanded if stage.condition == "command_idle" else clocks.accessed
    active = clocks.guest_active
    if policy.guest_extension is not None:
        active = min(active, used + policy.guest_extension)
    return max(used, active) + stage.after


def _end_applies(action: Action, state: State, halted_by: HaltedBy | None) -> bool:
    if action is Action.DELETE and state is not State.RUNNING and halted_by:
        return halted_by in ("timer", "crash")
    return state in (State.RUNNING, State.PAUSED)


def schedule(
    lifetime: Lifetime, clocks: Clocks, state: State, halted_by: HaltedBy | None = None
) -> list[tuple[float, Action]]:
    """All that will be done to a sandbox that stays as it is, and when."""
    planned = [(idle_deadline(lifetime.idle, s, clocks), s.action) for s in lifetime.idle.stages]
    end = lifetime.end(clocks)
    if end and _end_applies(lifetime.max_lifetime_action, state, halted_by):
        planned.append((end, lifetime.max_lifetime_action))
    if lifetime.suspended_expiry and state is State.SUSPENDED:
        planned.append((clocks.slept + lifetime.suspended_expiry, Action.DELETE))
    planned = [(when, action) for when, action in planned if state in _APPLIES_TO[action]]
    if lifetime.snapshots and state is State.RUNNING:
        last = max(clocks.snapshotted, clocks.woke)
        planned.append((last + lifetime.snapshots.interval, Action.CHECKPOINT))
    return planned


def deletion_time(
    lifetime: Lifetime, clocks: Clocks, state: State, halted_by: HaltedBy | None
) -> float | None:
    """When a sandbox that nobody uses will be deleted, if ever."""
    planned = schedule(lifetime, clocks, state, halted_by)
    times = [when for when, action in planned if action is Action.DELETE]
    if expiry := lifetime.suspended_expiry:
        times += [when + expiry for when, action in planned if action is Action.SUSPEND]
    return min(times, default=None)


def severity(action: Action) -> int:
    return [Action.CHECKPOINT, *_APPLIES_TO].index(action)
