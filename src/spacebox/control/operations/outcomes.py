"""Ends an operation, and once that is committed, measures and logs it."""

from functools import partial
from typing import Any

import structlog
from prometheus_client import Histogram

from spacebox.model.audit import SERVER
from spacebox.model.errors import SpaceboxError
from spacebox.model.operations import Operation
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import BootInfo
from spacebox.store.database import Transaction, after_commit
from spacebox.store.queries import audit, operations

log = structlog.get_logger()

_SECONDS = Histogram(
    "spacebox_operation_seconds",
    "Lifecycle operations, from their acceptance to their end.",
    ("action", "boot_mode", "outcome"),
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
)


def succeed(
    tx: Transaction,
    operation: Operation,
    state: State,
    *,
    changed: bool,
    boot: BootInfo | None = None,
    **more: Any,
) -> Operation:
    ended = operations.succeed(tx, operation, state, changed=changed, **more)
    after_commit(tx, partial(_report, ended, boot))
    return ended


def fail(tx: Transaction, operation: Operation, error: SpaceboxError) -> Operation:
    ended = operations.fail(tx, operation, error)
    what = ended.organization_id, "operation.fail", ended.id
    audit.record(tx, *what, sandbox_id=ended.sandbox_id, by=SERVER, code=error.code)
    after_commit(tx, partial(_report, ended, None))
    return ended


def _report(operation: Operation, boot: BootInfo | None) -> None:
    # Two replicas' clocks may disagree.
    seconds = max(0.0, (operation.completed_at or 0) - operation.created_at)
    labels = {
        "action": operation.action.value,
        "boot_mode": boot.boot_mode if boot else "none",
        "outcome": operation.state,
    }
    _SECONDS.labels(**labels).observe(seconds)
    ids = {"operation_id": operation.id, "sandbox_id": operation.sandbox_id}
    log.info("operation ended", **ids, **labels, seconds=round(seconds, 4))
