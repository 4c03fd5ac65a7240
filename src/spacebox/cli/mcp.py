"""The `mcp` command. The user configures the sandbox with its flags, and the model can't."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from spacebox.cli import options
from spacebox.cli.options import CreateOptions, with_create_options
from spacebox.model.errors import InvalidRequestError

_DEFAULT_TEMPLATE = "code-interpreter"


@with_create_options
def mcp(
    *,
    template: Annotated[
        str | None, typer.Option(help=f"The template to start from [default: {_DEFAULT_TEMPLATE}].")
    ] = None,
    create_options: CreateOptions,
    snapshot: options.Snapshot = None,
    env: options.Env = None,
    sandbox: Annotated[
        str | None, typer.Option(metavar="ID", help="Use this sandbox as it is, and keep it.")
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve streamable HTTP instead of stdio. All clients share the one sandbox. They "
            "send the token in SPACE_MCP_TOKEN, or else one that is printed.",
        ),
    ] = None,
    http_name: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Another name by which clients reach --http."),
    ] = None,
) -> None:
    """Give a model a sandbox, as an MCP server."""
    configured = create_options != CreateOptions() or (template, snapshot, env) != (
        None,
        None,
        None,
    )
    if sandbox is not None and configured:
        raise InvalidRequestError(
            "--sandbox uses a sandbox as it is, so it takes no template, shape, volume, --env or "
            "policy"
        )
    if template is not None and snapshot is not None:
        raise InvalidRequestError("a snapshot has its own template, so drop --template")
    if create_options.image and (template or snapshot):
        raise InvalidRequestError("give one of --template, --image and --snapshot")
    if http_name and http is None:
        raise InvalidRequestError("--http-name needs --http")

    from spacebox import AsyncSandbox

    _check_destinations([*(create_options.allow or ()), *(create_options.deny or ())])
    arguments = create_options.sdk_arguments()
    arguments["network_policy"] = _read_policy(create_options.network_policy)
    create = partial(
        AsyncSandbox.create,
        template or (None if snapshot or create_options.image else _DEFAULT_TEMPLATE),
        name="mcp",
        ephemeral=True,
        wait_for_capacity=20,  # A client gives up on a tool after about a minute.
        snapshot=snapshot,
        env=options.variables_from(env),
        **arguments,
    )

    from spacebox.mcp import http_transport, server
    from spacebox.mcp.sandbox_provider import SandboxProvider

    endpoint = None if http is None else http_transport.Endpoint(http, http_name or [])
    if sandbox is None:
        server.serve(SandboxProvider(create, owned=True), endpoint)
    else:
        server.serve(SandboxProvider(partial(AsyncSandbox.connect, sandbox), owned=False), endpoint)


def _check_destinations(destinations: list[str]) -> None:
    """Report a mistyped destination to the user now, not to the model at its first call."""
    from spacebox.model.network import shorthand

    for each in destinations:
        try:
            if each != "*":
                shorthand.destination(each)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None


def _read_policy(path: str | None) -> dict[str, Any] | None:
    """Read the policy file once, at the start: the model may have other tools that can edit it."""
    from spacebox.client.policy import policies

    if path is None:
        return None
    # Even an empty file replaces the template's policy.
    return {"egress": {}} | policies.read(Path(path))
