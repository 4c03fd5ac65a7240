"""Commands that run a command in a sandbox."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spacebox.cli.options import (
    CreateOptions,
    Env,
    SandboxId,
    Snapshot,
    Template,
    User,
    Workdir,
    mebibytes,
    sandbox_class,
    variables_from,
    with_create_options,
)
from spacebox.cli.output import SPACEBOX_FAILURE
from spacebox.cli.resources.datasets import DatasetMounts, mounts_from
from spacebox.cli.sandbox import run_files
from spacebox.cli.sandbox.cp import DEFAULT_MAX_MIB, DownloadOptions, MaxEntries, MaxSize
from spacebox.cli.sandbox.egress import report_denials
from spacebox.client.files.transfer.download_limits import MAX_ENTRIES
from spacebox.model.errors import InvalidRequestError, SpaceboxError
from spacebox.model.sandbox.commands import Command

if TYPE_CHECKING:
    from spacebox import Limits, Sandbox

Argv = Annotated[list[str], typer.Argument(metavar="COMMAND...", show_default=False)]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="Kill it after this long.")]
Interactive = Annotated[
    bool | None,
    typer.Option(
        "--interactive/--no-stdin",
        "-i/-n",
        help="Pass stdin on, or don't. By default it is passed on unless it is a terminal.",
        show_default=False,
    ),
]

Tty = Annotated[bool, typer.Option("--tty", "-t", help="Run it on a terminal.")]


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


@with_create_options
def run(
    command: Argv,
    *,
    template: Template = None,
    create_options: CreateOptions,
    snapshot: Snapshot = None,
    dataset: DatasetMounts = None,
    copy: run_files.Copy = None,
    out: run_files.Out = None,
    gitignore: run_files.CopyGitignore = False,
    out_gitignore: run_files.OutGitignore = False,
    max_size: MaxSize = DEFAULT_MAX_MIB,
    max_entries: MaxEntries = MAX_ENTRIES,
    env: Env = None,
    workdir: Workdir = None,
    user: User = None,
    timeout: Timeout = None,
    cpu_time: CpuTime = None,
    max_memory: MaxMemory = None,
    max_processes: MaxProcesses = None,
    max_output: MaxOutput = None,
    interactive: Interactive = None,
    tty: Tty = False,
) -> None:
    """Run one command in a fresh sandbox, and delete it afterwards."""
    limits = limits_from(cpu_time, max_memory, max_processes, max_output)
    guest_command = Command(
        command, cwd=workdir, env=variables_from(env), user=user, timeout=timeout, limits=limits
    )
    _check_terminal(guest_command, interactive, tty)
    copies, outs = run_files.copies_from(copy), run_files.outs_from(out)
    with sandbox_class().create(
        template,
        snapshot=snapshot,
        datasets=mounts_from(dataset),
        ephemeral=True,
        **create_options.sdk_arguments(),
    ) as box:
        first_directory = run_files.upload_all(box, copies, user, gitignore)
        workdir = workdir or first_directory
        try:
            code = _run_attached(box, replace(guest_command, cwd=workdir), interactive, tty)
        except SystemExit as exit_request:  # A signal ended the command. Still copy its files out.
            code = int(exit_request.code or 0)
        options = DownloadOptions(
            user=user, gitignore=out_gitignore, max_mib=max_size, max_entries=max_entries
        )
        if not run_files.download_all(box, outs, workdir, options):
            code = code or SPACEBOX_FAILURE
        with suppress(SpaceboxError):  # The command's own exit code matters more.
            report_denials(box.network.summary())
    raise typer.Exit(code)


def execute(
    sandbox: SandboxId,
    command: Argv,
    env: Env = None,
    workdir: Workdir = None,
    user: User = None,
    timeout: Timeout = None,
    cpu_time: CpuTime = None,
    max_memory: MaxMemory = None,
    max_processes: MaxProcesses = None,
    max_output: MaxOutput = None,
    interactive: Interactive = None,
    tty: Tty = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Start it, print its id, and leave it to run.")
    ] = False,
) -> None:
    """Run a command in an existing sandbox. Options come before its id."""
    argv = command[1:] if command[0] == "--" else command
    if not argv or argv[0].startswith("-"):
        raise InvalidRequestError("usage: spacebox exec [OPTIONS] SANDBOX [--] COMMAND...")
    if detach and (interactive or tty):
        raise InvalidRequestError("a detached command has no input, so -d excludes -i and -t")
    limits = limits_from(cpu_time, max_memory, max_processes, max_output)
    guest_command = Command(
        argv, cwd=workdir, env=variables_from(env), user=user, timeout=timeout, limits=limits
    )
    _check_terminal(guest_command, interactive, tty)
    box = sandbox_class().connect(sandbox)
    if detach:
        print(box.start(argv, limits=limits, **_start_arguments(guest_command)).id)
    else:
        raise typer.Exit(_run_attached(box, guest_command, interactive, tty))


def _check_terminal(command: Command, interactive: bool | None, tty: bool) -> None:
    if tty and interactive is False:
        raise InvalidRequestError("a terminal always takes input, so -t and -n exclude each other")
    if tty and command.limits:
        raise InvalidRequestError("a command on a terminal takes no limit but --timeout")


def _run_attached(box: "Sandbox", command: Command, interactive: bool | None, tty: bool) -> int:
    from spacebox.cli.sandbox import attach, terminal
    from spacebox.client.commands.process import deadline_in

    if interactive is None:
        interactive = sys.stdin is not None and not sys.stdin.isatty()
    options = _start_arguments(command)
    with attach.exiting_on_signals():
        if tty:
            cols, rows = terminal.size()
            process = box.terminal(command.argv, cols=cols, rows=rows, **options)
        else:
            process = box.start(command.argv, stdin=interactive, limits=command.limits, **options)
        process.deadline = deadline_in(command.timeout)
        if tty:
            return terminal.connect(box, process, detachable=False)
        return attach.connect(process, interactive=interactive)


def _start_arguments(command: Command) -> dict[str, Any]:
    return {
        "env": command.env,
        "cwd": command.cwd,
        "user": command.user,
        "timeout": command.timeout,
    }
