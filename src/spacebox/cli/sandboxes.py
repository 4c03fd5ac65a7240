"""Commands that work on sandboxes, through the SDK, so against any server."""

import os
import posixpath
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.egress import report_denials
from spacebox.cli.options import (
    Allow,
    Deny,
    Disk,
    Env,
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
    seconds,
    secrets_from,
    variables_from,
)
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import InvalidRequestError, NotFoundError, SpaceboxError

if TYPE_CHECKING:
    from spacebox import Sandbox

Argv = Annotated[list[str], typer.Argument(metavar="COMMAND...", show_default=False)]
Hardware = Annotated[bool, typer.Option("--require-kvm", help="Fail rather than be emulated.")]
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

_REMOTE = re.compile(r"(sbx_[^:/]+):(.*)", re.DOTALL)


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
    env: Env = None,
    workdir: Workdir = None,
    user: User = None,
    timeout: Timeout = None,
    interactive: Interactive = None,
    tty: Tty = False,
) -> None:
    """Run one command in a fresh sandbox, and delete it afterwards."""
    variables = variables_from(env)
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
        code = _attached(box, command, variables, workdir, user, timeout, interactive, tty)
        with suppress(SpaceboxError):  # The command's own exit code matters more.
            report_denials(box.network.summary())
    raise typer.Exit(code)


def create(
    template: Template = "seed",
    name: Annotated[str | None, typer.Option(help="A name to show in lists.")] = None,
    vcpu: Vcpu = None,
    memory: Memory = None,
    disk: Disk = None,
    require_kvm: Hardware = False,
    allow: Allow = None,
    deny: Deny = None,
    secret: Secret = None,
    network_policy: PolicyFile = None,
    env: Env = None,
    snapshot: Snapshot = None,
    idle_timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Suspend it after this long unused. It wakes when it is next used.",
        ),
    ] = None,
    max_lifetime: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Suspend it after this long, however busy."),
    ] = None,
    delete: Annotated[bool, typer.Option("--then-delete", help="Delete it then, instead.")] = False,
    suspended_expiry: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Delete it after this long suspended.")
    ] = None,
) -> None:
    """Create a sandbox, and print its id."""
    box = sandbox_class().create(
        template,
        name=name,
        snapshot=snapshot,
        idle_timeout=seconds(idle_timeout),
        idle_action="delete" if delete and idle_timeout else None,
        max_lifetime=seconds(max_lifetime),
        max_lifetime_action="delete" if delete and max_lifetime else "suspend",
        suspended_expiry=seconds(suspended_expiry),
        env=variables_from(env),
        vcpu=vcpu,
        memory_mib=memory,
        disk_mib=disk,
        require_isolation="hardware" if require_kvm else None,
        network_policy=network_policy,
        allow=allow or (),
        deny=deny or (),
        secrets=secrets_from(secret),
    )
    print(box.id)


def ls(
    as_json: JsonFlag = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
) -> None:
    """List sandboxes."""
    found = sandbox_class().list()
    if as_json:
        print_json(found)
    elif quiet:
        sys.stdout.writelines(f"{box.id}\n" for box in found)
    else:
        header = ("ID", "NAME", "STATE", "TEMPLATE", "RUNTIME", "ACCELERATOR", "CREATED")
        rows = [
            (b.id, b.name, b.state, b.template, b.runtime, b.accelerator, b.created_at)
            for b in found
        ]
        print_table(header, rows)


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


def cp(source: str, destination: str, user: User = None) -> None:
    """Copy a file or directory in or out. One side is SANDBOX:PATH.

    As with cp, a destination that is a directory receives the source under its own name. To copy
    only a directory's contents, end the source with /.
    """
    outward, inward = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    if outward and not inward:
        target = Path(destination)
        if target.is_dir() or destination.endswith(("/", os.sep)):
            target /= _own_name(outward[2])
        sandbox_class().connect(outward[1]).files.download(outward[2] or ".", target, user=user)
    elif inward and not outward:
        box, path = sandbox_class().connect(inward[1]), inward[2] or "."
        if path.endswith("/") or _is_directory(box, path, user):
            path = posixpath.join(path, _own_name(source.replace(os.sep, "/")))
        box.files.upload(source, path, user=user)
    else:
        raise InvalidRequestError("exactly one of the two paths must be SANDBOX:PATH")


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


def _own_name(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _is_directory(box: "Sandbox", path: str, user: str | None) -> bool:
    try:
        return box.files.stat(f"{path}/", user=user).file_type == "directory"
    except (NotFoundError, InvalidRequestError):
        return False
