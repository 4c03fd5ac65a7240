"""Options that limit one command."""

from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import mebibytes

if TYPE_CHECKING:
    from spacebox import Limits

CpuTime = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Kill it after this much CPU time.")
]
MaxMemory = Annotated[
    int | None,
    typer.Option(
        metavar="SIZE", parser=mebibytes, help="Kill it if it needs more memory than this."
    ),
]
MaxProcesses = Annotated[
    int | None, typer.Option(metavar="COUNT", help="Refuse it more processes and threads.")
]
MaxOutput = Annotated[
    int | None, typer.Option(metavar="BYTES", help="Kill it if it prints more than this.")
]


def limits_from(
    cpu_time: float | None, memory_mib: int | None, processes: int | None, output_bytes: int | None
) -> "Limits | None":
    from spacebox import Limits

    limits = Limits(
        cpu_time=cpu_time, memory_mib=memory_mib, processes=processes, output_bytes=output_bytes
    )
    return None if limits == Limits() else limits
