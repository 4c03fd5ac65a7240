"""A sandbox's idle policy and lifetime, and the actions that they schedule. All in seconds."""

from dataclasses import dataclass, fields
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
    # How long after the last use the guest's own activity may postpone the stages.
    guest_extension: float | None = None
    # Whether an empty `wake_on` was requested, as opposed to being the default.
    wake_chosen: bool = False

    @property
    def has_wake_policy(self) -> bool:
        return bool(self.wake_on) or self.wake_chosen

    @property
    def timeout(self) -> IdleStage | None:
        """The only stage, if the policy is simple enough to show as `idle_timeout`."""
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
    # Counted from each boot or restore, however busy the sandbox is.
    max_lifetime: float | None = None
    max_lifetime_action: Action = Action.SUSPEND
    suspended_expiry: float | None = None
    snapshots: SnapshotSchedule | None = None
    # A deadline that replaces `max_lifetime` until the next boot or restore.
    until: float | None = None

    def end(self, clocks: "Clocks") -> float | None:
        if self.until and self.until >= clocks.woke:
            return self.until
        return clocks.woke + self.max_lifetime if self.max_lifetime else None


@dataclass(frozen=True)
class Clocks:
    """When each event that a timer counts from last happened. The fields are column names."""

    accessed: float
    commanded: float
    guest_active: float
    woke: float
    slept: float
    snapshotted: float

    @classmethod
    def all_at(cls, when: float) -> "Clocks":
        return cls(**{clock.name: when for clock in fields(cls)})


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
    """List the actions, with their times, that are due if the sandbox's state stays the same."""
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
    """Return when the sandbox will be deleted if nobody uses it, or None for never."""
    planned = schedule(lifetime, clocks, state, halted_by)
    times = [when for when, action in planned if action is Action.DELETE]
    if expiry := lifetime.suspended_expiry:
        times += [when + expiry for when, action in planned if action is Action.SUSPEND]
    return min(times, default=None)


def severity(action: Action) -> int:
    """Rank a scheduled action, from a checkpoint (lowest) to a delete."""
    return [Action.CHECKPOINT, *_APPLIES_TO].index(action)
