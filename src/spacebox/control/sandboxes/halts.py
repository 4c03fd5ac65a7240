"""Who halted a sandbox, and so what the server may do to it without a request."""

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
    """Whether the node paused it for lack of disk space, which waking it would make worse."""
    return sandbox.state is State.PAUSED and sandbox.failure == PAUSED_FOR_DISK_SPACE


def check_still_wanted(operation: Operation, sandbox: Sandbox) -> None:
    """Fail a triggered operation if a request or a use has overtaken it while it was queued."""
    trigger = operation.arguments.trigger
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


def record_halted_by(tx: Transaction, operation: Operation, sandbox: Sandbox) -> None:
    """A user's request counts even if the server has already done the same."""
    if operation.action not in _HALTING:
        return
    if operation.arguments.trigger is None:
        sandboxes.set_halted_by(tx, sandbox.id, "user")
    elif sandbox.state is State.RUNNING:
        sandboxes.set_halted_by(tx, sandbox.id, "timer")


def renew_ended_lifetime(tx: Transaction, sandbox: Sandbox) -> None:
    """Restart a lifetime that ended during a pause, or the resumed sandbox would be deleted."""
    if (end := sandbox.lifetime.end(sandbox.clocks)) and end <= (now := time.time()):
        sandboxes.set_clocks(tx, sandbox.id, replace(sandbox.clocks, woke=now))
