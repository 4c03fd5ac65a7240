"""Commands for working in a sandbox: a terminal, its ports, its files' changes and its sessions."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from spacebox.cli.options import (
    Env,
    SandboxId,
    User,
    Workdir,
    announce_local_server,
    sandbox_class,
    variables_from,
)
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import printable

sessions = typer.Typer(help="See and revoke a sandbox's sessions.", no_args_is_help=True)


def shell(
    sandbox: Annotated[
        str | None, typer.Argument(metavar="[SANDBOX]", help="Default: a fresh one, deleted after.")
    ] = None,
    template: Annotated[str | None, typer.Option(help="For a fresh sandbox.")] = None,
    attach: Annotated[
        str | None, typer.Option(metavar="SESSION", help="Come back to this terminal.")
    ] = None,
    env: Env = None,
    workdir: Workdir = None,
    user: User = None,
) -> None:
    """Open a terminal. Typing ~. at the start of a line detaches, and leaves it running."""
    from spacebox.cli.sandbox import terminal

    if (sandbox and template) or (attach and (not sandbox or env or workdir or user)):
        raise InvalidRequestError("usage: spacebox shell [SANDBOX [--attach ID] | --template NAME]")
    columns, rows = terminal.size()
    variables, sdk = variables_from(env), sandbox_class()
    box = sdk.connect(sandbox) if sandbox else sdk.create(template or "seed", ephemeral=True)
    try:
        if attach:
            process = box.process(attach)
        else:
            process = box.terminal(
                terminal.SHELL, cols=columns, rows=rows, env=variables, cwd=workdir, user=user
            )
        raise typer.Exit(terminal.connect(box, process, detachable=bool(sandbox)))
    finally:
        if not sandbox:
            box.delete()


def port(
    sandbox: SandboxId,
    ports: Annotated[str, typer.Argument(metavar="[LOCAL:]PORT", help="LOCAL 0 picks a free one.")],
    address: Annotated[str, typer.Option(help="The local address to listen on.")] = "127.0.0.1",
) -> None:
    """Forward a local TCP port to one in the sandbox, until Ctrl-C."""
    import asyncio

    from spacebox.cli.sandbox.forward import forward

    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", ports)
    if match is None or int(match[1] or 0) > 65535:
        raise InvalidRequestError(f"{ports!r} is not PORT or LOCAL:PORT")
    announce_local_server()
    with suppress(KeyboardInterrupt):
        asyncio.run(forward(sandbox, address, int(match[1] or match[2]), int(match[2])))


def preview(
    sandbox: SandboxId,
    port: Annotated[int | None, typer.Argument(help="Without one, list the open ports.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone open it.")] = False,
    close: Annotated[bool, typer.Option("--close", help="Close it, and void its links.")] = False,
) -> None:
    """Print a URL at which a browser opens a port of the sandbox."""
    if (close and public) or (port is None and (close or public)):
        raise InvalidRequestError("usage: spacebox preview SANDBOX [PORT [--public | --close]]")
    ports = sandbox_class().connect(sandbox).ports
    if port is None:
        rows = [(each.port, each.visibility, each.preview_url) for each in ports.list()]
        print_table(("PORT", "VISIBILITY", "URL"), rows)
    elif close:
        ports.close(port)
    else:
        print(ports.open(port, public=public).preview_url)


def watch(
    sandbox: SandboxId,
    path: Annotated[str, typer.Argument()] = ".",
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="All below it.")] = False,
    user: User = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Print the changes to a file or a directory, until Ctrl-C."""
    files = sandbox_class().connect(sandbox).files
    with suppress(KeyboardInterrupt), files.watch(path, recursive=recursive, user=user) as events:
        for event in events:
            line = printable(f"{event.kind:<9}{event.path}")
            print(json.dumps(asdict(event)) if as_json else line, flush=True)


@sessions.command()
def ls(sandbox: SandboxId, as_json: JsonFlag = False) -> None:
    """List its commands, terminals, watches and port sessions, the newest first."""
    found = sandbox_class().connect(sandbox).sessions()
    if as_json:
        print_json(found)
        return
    rows = []
    for each in found:
        target = each.target_port or each.target_path or " ".join(each.command or ())[:60]
        rows.append((each.id, each.state, each.created_at, target))
    print_table(("ID", "STATE", "CREATED", "TARGET"), rows)


@sessions.command()
def revoke(sandbox: SandboxId, session: str) -> None:
    """Void a session's tokens, and close its streams."""
    sandbox_class().connect(sandbox).revoke_session(session)
