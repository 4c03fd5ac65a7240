"""Commands that run a command in a sandbox, and wait for it."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli import cargo
from spacebox.cli.copying import DEFAULT_MAX_MIB, MaxEntries, MaxSize, Outward
from spacebox.cli.egress import report_denials
from spacebox.cli.options import (
    Allow,
    Deny,
    Disk,
    Env,
    Hardware,
    Memory,
    PolicyFile,
    SandboxId,
    Secret,
    Snapshot,
    Template,
    User,
    Vcpu,
    Workdir,
    sandbox_class,
    secrets_from,
    variables_from,
)
from spacebox.client.download_limits import MAX_ENTRIES
from spacebox.model.errors import InvalidRequestError, SpaceboxError

if TYPE_CHECKING:
    from spacebox import Sandbox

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

_OUR_FAILURE = 125


def run(
    command: Argv,
    template: Template = "seed",
    vcpu: Vcpu = None,
    memory: Memory = None,
    disk: Disk = None,
    require_kvm: Hardware = False,
    allow: Allow = None,
    deny: Deny = None,
    secret: Secret = None,
    network_policy: PolicyFile = None,
    snapshot: Snapshot = None,
    copy: cargo.Copy = None,
    out: cargo.Out = None,
    gitignore: cargo.CopyGitignore = False,
    out_gitignore: cargo.OutGitignore = False,
    max_size: MaxSize = DEFAULT_MAX_MIB,
    max_entries: MaxEntries = MAX_ENTRIES,
    env: Env = None,
    workdir: Workdir = None,
    user: User = None,
    timeout: Timeout = None,
    interactive: Interactive = None,
    tty: Tty = False,
) -> None:
    """Run one command in a fresh sandbox, and delete it afterwards."""
    variables = variables_from(env)
    copies, outs = cargo.copies_from(copy), cargo.outs_from(out)
    with sandbox_class().create(
        template,
        vcpu=vcpu,
        memory_mib=memory,
        disk_mib=disk,
        require_isolation="hardware" if require_kvm else None,
        network_policy=network_policy,
        allow=allow or (),
        deny=deny or (),
        secrets=secrets_from(secret),
        snapshot=snapshot,
        ephemeral=True,
    ) as box:
        first_directory = cargo.load(box, copies, user, gitignore)
        workdir = workdir or first_directory
        try:
            code = _attached(box, command, variables, workdir, user, timeout, interactive, tty)
        except SystemExit as ending:  # A signal ended it. What it made is still wanted.
            code = int(ending.code or 0)
        if not cargo.unload(
            box, outs, workdir, Outward(user, out_gitignore, max_size, max_entries)
        ):
            code = code or _OUR_FAILURE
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
    interactive: Interactive = None,
    tty: Tty = False,
) -> None:
    """Run a command in an existing sandbox. Options come before its id."""
    argv = command[1:] if command[0] == "--" else command
    if not argv or argv[0].startswith("-"):
        raise InvalidRequestError("usage: spacebox exec [OPTIONS] SANDBOX [--] COMMAND...")
    box = sandbox_class().connect(sandbox)
    raise typer.Exit(
        _attached(box, argv, variables_from(env), workdir, user, timeout, interactive, tty)
    )


def _attached(
    box: "Sandbox",
    argv: list[str],
    env: dict[str, str],
    cwd: str | None,
    user: str | None,
    timeout: float | None,
    interactive: bool | None,
    tty: bool,
) -> int:
    from spacebox.cli import attach, terminal

    if not tty:
        return attach.run_attached(box, argv, env, cwd, user, timeout, interactive)
    if interactive is False:
        raise InvalidRequestError("a terminal always takes input, so -t and -n exclude each other")
    cols, rows = terminal.size()
    process = box.terminal(argv, cols=cols, rows=rows, env=env, cwd=cwd, user=user, timeout=timeout)
    return terminal.join(box, process, detachable=False)
