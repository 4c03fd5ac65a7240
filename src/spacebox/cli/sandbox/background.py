"""Commands that show what runs in the background, and what it has printed."""

import os
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import SandboxId, sandbox_class
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import NotFoundError, NotRunningError, OutputLostError
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox import ProcessInfo, Sandbox

_COMMAND_COLUMNS = 60


def ps(
    sandbox: Annotated[str | None, typer.Argument(metavar="[SANDBOX]")] = None,
    ended: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the commands of a sandbox, or of all that are running."""
    sdk = sandbox_class()
    found: list[tuple[Sandbox, ProcessInfo]] = []
    if sandbox:
        box = _connect_and_wake(sandbox)
        found += [(box, each) for each in box.processes(ended=ended)]
    else:
        for info in sdk.list(state="running"):
            with suppress(NotFoundError, NotRunningError):
                box = sdk.connect(info.id)
                found += [(box, each) for each in box.processes(ended=ended)]
        if asleep := sdk.list(state=["suspended", "paused"]):
            say(f"asleep, and so left out: {len(asleep)}; `spacebox ps SANDBOX` wakes one")
    if as_json:
        print_json([{"sandbox_id": box.id, **asdict(each)} for box, each in found])
        return
    rows = [
        (box.info.name or box.id, each.id, _state(each), each.created_at, _command_line(each))
        for box, each in found
    ]
    print_table(("SANDBOX", "ID", "STATE", "STARTED", "COMMAND"), rows)


def logs(
    sandbox: SandboxId,
    process: Annotated[str | None, typer.Argument(metavar="[ID]", show_default=False)] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print a command's output: by default that of the newest one running, or else the newest.

    It includes what its background children have written since it ended. Ctrl-C ends this,
    and not the command.
    """
    box = _connect_and_wake(sandbox)
    if process is None:
        if not (known := box.processes() or box.processes(ended=True)):
            raise NotFoundError("the sandbox has run no command since it last booted")
        process = known[-1].id
    reader = box.process(process)
    while True:
        try:
            for output in chain(reader if follow else (), reader.so_far()):
                stream = sys.stdout if output.stream == "stdout" else sys.stderr
                stream.buffer.write(output.data)
                stream.buffer.flush()
            return
        except OutputLostError:
            say("some output is missing here: the sandbox keeps only the newest")
        except BrokenPipeError:  # As with `| head`. Keep the flush at exit from failing too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return


def _connect_and_wake(sandbox: str) -> "Sandbox":
    """Connect to a sandbox and wake it, since its commands' output is in its memory."""
    box = sandbox_class().connect(sandbox)
    if box.info.state in ("suspended", "paused") and not box.info.failure_message:
        say(f"waking {sandbox}, which is {box.info.state}")
        box.wake()
    return box


def _state(process: "ProcessInfo") -> str:
    return f"{process.reason} ({process.exit_code})" if process.reason else "running"


def _command_line(process: "ProcessInfo") -> str:
    line = shlex.join(process.command)
    return line if len(line) <= _COMMAND_COLUMNS else f"{line[: _COMMAND_COLUMNS - 3]}..."
