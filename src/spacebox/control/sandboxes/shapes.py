"""The shape that a request leads to."""

from spacebox.config.settings import Settings
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import Shape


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


def check_disk_keeps_its_data(has: Shape, wanted: Shape) -> None:
    if wanted.disk_mib < has.disk_mib:
        message = f"the disk has {has.disk_mib} MiB, and a disk can't shrink"
        raise InvalidRequestError(message, field="resources.disk_mib")
