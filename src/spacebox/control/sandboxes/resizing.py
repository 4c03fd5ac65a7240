"""Changes a sandbox's shape, in the caller's transaction.

A disk grows as soon as the guest runs. Memory and vCPUs are fixed while a guest has memory, so a
new amount waits in `next_shape`, and takes its room at the next boot.
"""

from dataclasses import replace

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.sandboxes import shapes
from spacebox.control.sandboxes.placement import Hosting
from spacebox.model.errors import ConflictError
from spacebox.model.records import Sandbox, Snapshot
from spacebox.model.sandbox.lifecycle import WITHOUT_MEMORY, WITHOUT_VM, State
from spacebox.model.sandbox.spec import MIB, SandboxConfig, Shape, TakesEffect
from spacebox.store.database import Transaction
from spacebox.store.queries import audit, sandboxes


def request(
    tx: Transaction,
    hosting: Hosting,
    settings: Settings,
    sandbox: Sandbox,
    resources: dict[str, int],
) -> None:
    config, owner = sandbox.config, sandbox.organization_id
    if sandbox.state is State.CREATING:
        raise ConflictError("the sandbox is still being created; resize it once it runs")
    wanted = shapes.resolve_shape(resources, settings, config.next_shape or config.shape)
    shapes.check_disk_keeps_its_data(config.shape, wanted)
    if more := wanted.disk_mib - config.shape.disk_mib:
        quotas.check_storage(tx, owner, more * MIB)
    if resources.keys() - {"disk_mib"}:
        check_room(tx, hosting, sandbox, wanted)
    has = wanted if sandbox.state in WITHOUT_MEMORY else config.shape
    config = replace(config, resources=config.resources | resources)
    sandboxes.set_config(tx, sandbox.id, _with_shapes(config, has, wanted))
    audit.record(tx, owner, "sandbox.resize", sandbox_id=sandbox.id, resources=resources)


def check_room(tx: Transaction, hosting: Hosting, sandbox: Sandbox, shape: Shape) -> None:
    """Check that it could run with this shape now, in place of what it has."""
    hosting.check_could_fit(shape)
    has = Shape(0, 0, 0) if sandbox.state in WITHOUT_VM else sandbox.config.shape
    more = Shape(max(shape.vcpu - has.vcpu, 0), max(shape.memory_mib - has.memory_mib, 0), 0)
    if more.vcpu or more.memory_mib:
        quotas.check_vm(tx, sandbox.organization_id, more)
        growth = replace(sandbox, config=replace(sandbox.config, shape=more))
        hosting.place(tx, growth, sandboxes.get_policy(tx, sandbox.id), cold=True)


def for_boot(config: SandboxConfig) -> SandboxConfig:
    return replace(config, shape=config.next_shape or config.shape, next_shape=None)


def as_of(config: SandboxConfig, snapshot: Snapshot) -> SandboxConfig:
    """Return the config of a sandbox that goes back to a snapshot. Its disk will grow again."""
    if not snapshot.has_memory:
        return for_boot(config)
    return _with_shapes(config, snapshot.shape, config.next_shape or config.shape)


def undo_disk(tx: Transaction, sandbox_id: str, disk_mib: int) -> None:
    """For a disk that can't grow, and so still has this size."""
    if sandbox := sandboxes.get(tx, sandbox_id):
        config = sandbox.config
        wanted = replace(config.next_shape or config.shape, disk_mib=disk_mib)
        config = replace(config, resources=config.resources | {"disk_mib": disk_mib})
        sandboxes.set_config(tx, sandbox_id, _with_shapes(config, config.shape, wanted))


def takes_effect(sandbox: Sandbox, running_with: Shape | None, name: str) -> TakesEffect:
    """Say when one field of the shape becomes what was asked for."""
    config = sandbox.config
    wanted = getattr(config.next_shape or config.shape, name)
    if running_with:
        return "now" if getattr(running_with, name) == wanted else "next_boot"
    if sandbox.state in WITHOUT_MEMORY or getattr(config.shape, name) != wanted:
        return "next_boot"
    return "next_wake"


def _with_shapes(config: SandboxConfig, has: Shape, wanted: Shape) -> SandboxConfig:
    has = replace(has, disk_mib=wanted.disk_mib)
    return replace(config, shape=has, next_shape=None if wanted == has else wanted)
