"""Brings a sandbox's state in the database into line with what its node reports."""

from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import STOPPED_BY_DOWN, State
from spacebox.model.sandbox.spec import SandboxReport
from spacebox.store.database import Transaction
from spacebox.store.queries import audit, sandboxes
from spacebox.util.text import storable


def apply(
    tx: Transaction,
    sandbox_id: str,
    report: SandboxReport | None,
    if_missing: str = "its host has no disk for it",
) -> None:
    sandbox = sandboxes.get(tx, sandbox_id)
    if sandbox is None or (report is None and sandbox.state is State.FAILED):
        return
    report = report or SandboxReport(sandbox_id, State.FAILED, if_missing)
    if differs(report, sandbox):
        if report.failure == STOPPED_BY_DOWN and sandbox.halted_by != "user":
            sandboxes.set_halted_by(tx, sandbox_id, "shutdown")
        sandboxes.set_state(tx, sandbox_id, report.state, failure=report.failure)
        owner = sandbox.organization_id
        audit.record(tx, owner, "sandbox.found", sandbox_id=sandbox_id, state=report.state)
    elif sandbox.halted_by and report.state is State.RUNNING:  # It ran on through an upgrade.
        sandboxes.set_halted_by(tx, sandbox_id, None)


def apply_unless_changed(tx: Transaction, seen: Sandbox, report: SandboxReport | None) -> None:
    """The report may be older than an operation that another replica has run since `seen`."""
    now = sandboxes.get(tx, seen.id)
    if now and (now.updated_at, now.placement) == (seen.updated_at, seen.placement):
        apply(tx, seen.id, report)


def differs(report: SandboxReport, sandbox: Sandbox) -> bool:
    failure = storable(report.failure or "")
    return report.state is not sandbox.state or failure != (sandbox.failure or "")
