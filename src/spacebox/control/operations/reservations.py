"""Takes what a step needs, in the transaction that claims it: quota, room and volumes."""

from dataclasses import replace

from spacebox.control.accounts import quotas
from spacebox.control.sandboxes import resizing
from spacebox.control.sandboxes.placement import Hosting, make_room
from spacebox.control.volumes import holds
from spacebox.model.operations import Operation, RollbackArguments
from spacebox.model.records import Sandbox
from spacebox.model.sandbox import lifecycle
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, WITHOUT_VM, State, Step
from spacebox.store.database import Transaction
from spacebox.store.queries import sandboxes, snapshots


def reserve(
    tx: Transaction, hosting: Hosting, operation: Operation, sandbox: Sandbox, step: Step
) -> Sandbox:
    """Return the sandbox as the step should see it."""
    if step is lifecycle.ROLL_BACK:
        return _for_rollback(tx, hosting, sandbox, operation.arguments_as(RollbackArguments))
    if step is lifecycle.START and sandbox.state in WITHOUT_MEMORY:
        if sandbox.config.next_shape:
            sandbox = replace(sandbox, config=resizing.for_boot(sandbox.config))
            sandboxes.set_config(tx, sandbox.id, sandbox.config)
        _take_room(tx, hosting, sandbox, cold=True)
        return holds.reacquire(tx, sandbox)
    if step.after is State.RUNNING and sandbox.state in WITHOUT_VM:
        _take_room(tx, hosting, sandbox, cold=step is lifecycle.START)
    elif (
        step is lifecycle.CREATE and sandbox.placement.generation and not sandbox.placement.node_id
    ):
        make_room(tx, hosting, sandbox)  # Its first node was lost.
    return sandbox


def rolled_back(tx: Transaction, sandbox_id: str, snapshot_id: str) -> Sandbox:
    """Give it the shape and the volumes' versions of the snapshot that its node has installed."""
    sandbox, snapshot = sandboxes.get(tx, sandbox_id), snapshots.get(tx, snapshot_id)
    assert sandbox
    assert snapshot
    versions = {each.volume_id: each.version for each in snapshot.volumes}
    volumes = tuple(replace(e, version=versions.get(e.volume_id)) for e in sandbox.config.volumes)
    config = replace(resizing.as_of(sandbox.config, snapshot), volumes=volumes)
    if config != sandbox.config:
        sandboxes.set_config(tx, sandbox_id, config)
    return replace(sandbox, config=config)


def _for_rollback(
    tx: Transaction, hosting: Hosting, sandbox: Sandbox, arguments: RollbackArguments
) -> Sandbox:
    afterwards = sandbox
    if snapshot := snapshots.get(tx, arguments.snapshot_id):
        holds.check_not_written_since(tx, snapshot)
        afterwards = replace(sandbox, config=resizing.as_of(sandbox.config, snapshot))
    if arguments.wake and sandbox.state in WITHOUT_VM:
        _take_room(tx, hosting, afterwards, cold=False)
    elif arguments.wake and afterwards.config.shape != sandbox.config.shape:
        resizing.check_room(tx, hosting, sandbox, afterwards.config.shape)
    return holds.reacquire(tx, sandbox) if sandbox.state in WITHOUT_MEMORY else sandbox


def _take_room(tx: Transaction, hosting: Hosting, sandbox: Sandbox, *, cold: bool) -> None:
    quotas.check_vm(tx, sandbox.organization_id, sandbox.config.shape)
    make_room(tx, hosting, sandbox, cold=cold)
