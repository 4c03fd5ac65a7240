"""Who halted a sandbox, and what the server may therefore do to it unasked.

An operation that no user asked for has a `trigger`:
"timer", "failed_suspend", "use" or "drain".
"""

import time
from dataclasses import replace

from spacebox.model.errors import ConflictError
from spacebox.model.operations import Operation
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import PAUSED_FOR_DISK_SPACE, Action, State, not_running
from spacebox.model.sandbox.lifetime import schedule
from spacebox.store.database import Transaction
from spacebox.store.queries import sandboxes

NOT_DUE = "not_due"
_HALTING = (Action.PAUSE, Action.SUSPEND, Action.STOP, Action.KILL, Action.ROLLBACK)


def paused_by_host(sandbox: Sandbox) -> bool:
    """For lack of disk, which waking it would only make worse."""
    return sandbox.state is State.PAUSED and sandbox.failure == PAUSED_FOR_DISK_SPACE


def check_still_wanted(operation: Operation, sandbox: Sandbox) -> None:
    """A user's operation, or a use, may have come between the decision and its turn."""
    trigger = operation.arguments.get("trigger")
    if trigger == "use" and sandbox.state is not State.RUNNING:
        users_own = sandbox.halted_by == "user" and not sandbox.lifetime.idle.has_wake_policy
        if users_own or paused_by_host(sandbox) or sandbox.state is State.STOPPED:
            raise not_running(sandbox.id, sandbox.state, sandbox.failure)
    elif trigger == "timer" and operation.attempt == 1:
        planned = schedule(sandbox.lifetime, sandbox.clocks, sandbox.state, sandbox.halted_by)
        due = {action for when, action in planned if when <= time.time()}
        if operation.action not in due:
            message = f"the sandbox was used or changed, so it is not time to {operation.action} it"
            raise ConflictError(message, reason=NOT_DUE)


def note(tx: Transaction, operation: Operation, sandbox: Sandbox) -> None:
    """A user's request counts even if the server has already done the same."""
    if operation.action not in _HALTING:
        return
    if "trigger" not in operation.arguments:
        sandboxes.set_halted_by(tx, sandbox.id, "user")
    elif sandbox.state is State.RUNNING:
        sandboxes.set_halted_by(tx, sandbox.id, "timer")


def renew_ended_lifetime(tx: Transaction, sandbox: Sandbox) -> None:
    """For a resume. If its lifetime ended during the pause, it would be deleted at once."""
    if (end := sandbox.lifetime.end(sandbox.clocks)) and end <= (now := time.time()):
        sandboxes.set_clocks(tx, sandbox.id, replace(sandbox.clocks, woke=now))
