"""A command's limits. They are apart from `commands` so that the SDK imports quickly."""

from dataclasses import dataclass
from typing import Literal

StreamName = Literal["stdout", "stderr"]

# The guest kernel's MAX_ARG_STRLEN, less the final NUL.
MAX_ARGUMENT_BYTES = 131071
# Its ARG_MAX, which a command's arguments and variables share.
MAX_COMMAND_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a command and all its descendants may use. They end when it does.

    `cpu_time` is in seconds. `processes` counts threads too. `output_bytes` covers stdout and
    stderr together.
    """

    cpu_time: float | None = None
    memory_mib: int | None = None
    processes: int | None = None
    output_bytes: int | None = None
