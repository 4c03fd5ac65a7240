"""Whether the node has room. Checked in the transaction that takes the room, so never twice."""

from spacebox.model.errors import CapacityError, InvalidRequestError
from spacebox.model.settings import Settings
from spacebox.model.values import NodeInfo, Shape
from spacebox.store import sandboxes
from spacebox.store.database import Transaction


def resolve_shape(
    requested: dict[str, int],
    settings: Settings,
    default: Shape | None = None,
    field: str = "resources",
) -> Shape:
    for name, value in requested.items():
        if value > (ceiling := getattr(settings, f"max_{name}")):
            message = f"{field}.{name} must be at most {ceiling} on this server"
            raise InvalidRequestError(message, field=f"{field}.{name}")
    return Shape(**vars(default or settings.default_shape) | requested)


def check(tx: Transaction, shape: Shape, node: NodeInfo, settings: Settings) -> None:
    count, memory_mib = sandboxes.in_use(tx)
    if count >= settings.max_sandboxes:
        message = f"the host already has its limit of {settings.max_sandboxes} live sandboxes"
        raise CapacityError(message, resource="sandboxes")
    free = node.memory_mib - memory_mib - (count + 1) * node.vm_overhead_mib
    if shape.memory_mib > free:
        message = f"the host has {max(free, 0)} MiB left to promise, not {shape.memory_mib}"
        raise CapacityError(message, resource="memory")
