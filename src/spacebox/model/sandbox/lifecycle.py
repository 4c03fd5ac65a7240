"""A sandbox's states, and the table of transitions between them.

An accepted action becomes an operation. When the operation runs, `step` looks up the transition
from the current state. The sandbox shows the step's `during` state while the node works, and
`after` once it is done. Any live state can also become FAILED, if the instance dies.
"""

from enum import StrEnum
from typing import NamedTuple

from spacebox.model.errors import ConflictError, NotRunningError


class State(StrEnum):
    CREATING = "creating"
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"
    RESTORING = "restoring"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"
    DELETING = "deleting"
    DELETED = "deleted"


class Action(StrEnum):
    CREATE = "create"
    PAUSE = "pause"
    RESUME = "resume"
    WAKE = "wake"
    STOP = "stop"
    KILL = "kill"
    START = "start"
    DELETE = "delete"
    SUSPEND = "suspend"
    RESTORE = "restore"
    ROLLBACK = "rollback"
    # Only in a cluster: moves a sandbox off a node that is being drained.
    MOVE = "move"
    # These leave the state as it is, so they are not in the table.
    UPDATE = "update"
    CHECKPOINT = "checkpoint"
    FORK = "fork"
    SAVE = "save"
    ENABLE_SNAPSHOTS = "enable_snapshots"
    DISABLE_SNAPSHOTS = "disable_snapshots"
    # Frees the volumes of a sandbox that has stopped or failed by itself.
    RELEASE = "release"
    # The target of these is a volume. They are done by the time that they are accepted.
    CREATE_VOLUME = "create_volume"
    RESIZE_VOLUME = "resize_volume"
    DELETE_VOLUME = "delete_volume"


class Step(NamedTuple):
    during: State
    after: State


CREATE = Step(State.CREATING, State.RUNNING)
PAUSE = Step(State.PAUSING, State.PAUSED)
RESUME = Step(State.RESUMING, State.RUNNING)
SUSPEND = Step(State.SUSPENDING, State.SUSPENDED)
RESTORE = Step(State.RESTORING, State.RUNNING)
# A rollback may end in STOPPED instead, or continue to RUNNING.
ROLL_BACK = Step(State.RESTORING, State.SUSPENDED)
STOP = Step(State.STOPPING, State.STOPPED)
START = Step(State.STARTING, State.RUNNING)
DELETE = Step(State.DELETING, State.DELETED)

_SETTLED = (State.RUNNING, State.PAUSED, State.SUSPENDED, State.STOPPED, State.FAILED)

TRANSITIONS: dict[Action, dict[State, Step]] = {
    Action.CREATE: {State.CREATING: CREATE},
    Action.PAUSE: {State.RUNNING: PAUSE},
    Action.RESUME: {State.PAUSED: RESUME},
    Action.SUSPEND: {State.RUNNING: SUSPEND, State.PAUSED: SUSPEND},
    Action.RESTORE: {State.SUSPENDED: RESTORE},
    Action.MOVE: {State.RUNNING: RESTORE},
    Action.WAKE: {State.PAUSED: RESUME, State.SUSPENDED: RESTORE, State.STOPPED: START},
    Action.STOP: {State.RUNNING: STOP, State.PAUSED: STOP, State.SUSPENDED: STOP},
    Action.KILL: {State.RUNNING: STOP, State.PAUSED: STOP, State.SUSPENDED: STOP},
    Action.ROLLBACK: dict.fromkeys(_SETTLED, ROLL_BACK),
    # A failed sandbox keeps its disk, so its owner may boot it again, but only on purpose.
    Action.START: {State.STOPPED: START, State.FAILED: START, State.SUSPENDED: START},
    Action.DELETE: {state: DELETE for state in State if state is not State.DELETED},
}

# The `failure` of a sandbox that `spacebox down --force` has stopped.
STOPPED_BY_DOWN = "`spacebox down --force` could not suspend it; `spacebox start` boots its disk"
# The `failure` of a sandbox that the node has paused, and will resume by itself.
PAUSED_FOR_DISK_SPACE = (
    "the host's disk was nearly full or refused a write; it resumes by itself once there is room"
)

VOLUME_ACTIONS = (Action.CREATE_VOLUME, Action.RESIZE_VOLUME, Action.DELETE_VOLUME)

COMING_UP = frozenset({State.CREATING, State.STARTING, State.RESUMING, State.RESTORING})
ASLEEP = frozenset({State.PAUSING, State.PAUSED, State.SUSPENDING, State.SUSPENDED})
# It has only its disk, so it holds no volume.
WITHOUT_MEMORY = frozenset({State.STOPPED, State.FAILED})
WITHOUT_VM = frozenset({State.SUSPENDED, State.STOPPED, State.FAILED, State.DELETED})


def step(action: Action, state: State) -> Step | None:
    """Return the step that `action` takes from `state`, or None if there is nothing to do."""
    steps = TRANSITIONS[action]
    if state in steps:
        return steps[state]
    for candidate in steps.values():
        if state is candidate.after:
            return None
        if state is candidate.during:  # A server died mid-step. Steps are safe to repeat.
            return candidate
    raise ConflictError(f"cannot {action} a sandbox that is {state}", state=state)


def not_running(sandbox_id: str, state: State, why: str | None = None) -> NotRunningError:
    details = {"reason": "sandbox_not_running", "state": str(state)}
    message = f"the sandbox is {state}" + (f": {why}" if why else "")
    if state not in (State.FAILED, State.DELETING, State.DELETED):
        verb = "start" if state in (State.STOPPED, State.STOPPING) else "wake"
        details["wake"] = f"POST /v1/sandboxes/{sandbox_id}:{verb}"
        if not why:
            message += f"; wake it with `spacebox wake {sandbox_id}`, or the SDK's `wake()`"
    return NotRunningError(message, **details)
