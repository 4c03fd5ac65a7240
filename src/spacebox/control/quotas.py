"""Quotas. Each check runs in the transaction that accepts the work, before the work is counted."""

from dataclasses import dataclass

from spacebox.model.errors import QuotaExceededError
from spacebox.model.values import MIB, Shape
from spacebox.store import accounts, usage
from spacebox.store.database import Transaction

# Each is a field of Limits and of Usage.
_MEASURES = {
    "sandboxes": usage.sandbox_count,
    "vcpu": usage.vcpu,
    "memory_mib": usage.memory_mib,
    "storage_mib": usage.storage_mib,
}


@dataclass(frozen=True)
class Usage:
    sandboxes: int
    vcpu: int
    memory_mib: int
    storage_mib: int


def usage_of(tx: Transaction, organization_id: str) -> Usage:
    return Usage(**{quota: measure(tx, organization_id) for quota, measure in _MEASURES.items()})


def check_vm(tx: Transaction, organization_id: str, shape: Shape) -> None:
    """Before a sandbox gets a VM."""
    _check(tx, organization_id, vcpu=shape.vcpu, memory_mib=shape.memory_mib)


def check_sandbox(tx: Transaction, organization_id: str, shape: Shape) -> None:
    """Before a sandbox gets a row, and with it a VM."""
    _check(tx, organization_id, sandboxes=1, storage_mib=shape.disk_mib)
    check_vm(tx, organization_id, shape)


def check_dataset(tx: Transaction, organization_id: str, size_bytes: int) -> None:
    _check(tx, organization_id, storage_mib=max(size_bytes // MIB, 1))


def check_snapshot(tx: Transaction, organization_id: str) -> None:
    """Its size is known only once it is taken, so any room at all will do."""
    _check(tx, organization_id, storage_mib=1)


def _check(tx: Transaction, organization_id: str, **wanted: int) -> None:
    limits = accounts.limits(tx, organization_id)
    for quota, more in wanted.items():
        if (limit := getattr(limits, quota)) is None:
            continue
        if (used := _MEASURES[quota](tx, organization_id)) + more > limit:
            raise QuotaExceededError(
                f"the organization's quota `{quota}` is {limit}, of which {used} is in use, "
                f"and this needs {more} more",
                quota=quota,
                used=str(used),
                limit=str(limit),
            )
