"""The command and its flags: all that the person decides, and the model can't."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from spacebox.cli import options
from spacebox.cli.options import Hardware
from spacebox.model.errors import InvalidRequestError

_DEFAULT_TEMPLATE = "code-interpreter"


def mcp(
    template: Annotated[
        str | None, typer.Option(help=f"The template to start from [default: {_DEFAULT_TEMPLATE}].")
    ] = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    require_kvm: Hardware = False,
    allow: options.Allow = None,
    deny: options.Deny = None,
    secret: options.Secret = None,
    network_policy: options.PolicyFile = None,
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
    shaping = (template, vcpu, memory, disk, allow, deny, secret, network_policy, snapshot, env)
    if sandbox is not None and (require_kvm or any(each is not None for each in shaping)):
        raise InvalidRequestError(
            "--sandbox uses a sandbox as it is, so it takes no template, shape, --env or policy"
        )
    if template is not None and snapshot is not None:
        raise InvalidRequestError("a snapshot has its own template, so drop --template")
    if http_name and http is None:
        raise InvalidRequestError("--http-name needs --http")

    from spacebox import AsyncSandbox

    create = partial(
        AsyncSandbox.create,
        None if snapshot else template or _DEFAULT_TEMPLATE,
        name="mcp",
        ephemeral=True,
        wait_for_capacity=20,  # A client gives up on a tool after about a minute.
        snapshot=snapshot,
        env=options.variables_from(env),
        require_isolation="hardware" if require_kvm else None,
        vcpu=vcpu,
        memory_mib=memory,
        disk_mib=disk,
        allow=_checked(allow),
        deny=_checked(deny),
        network_policy=_policy_in(network_policy),
        secrets=options.secrets_from(secret),
    )

    from spacebox.mcp import http_transport, server
    from spacebox.mcp.sandbox_provider import SandboxProvider

    endpoint = None if http is None else http_transport.Endpoint(http, http_name or [])
    if sandbox is None:
        server.serve(SandboxProvider(create, owned=True), endpoint)
    else:
        server.serve(SandboxProvider(partial(AsyncSandbox.connect, sandbox), owned=False), endpoint)


def _checked(destinations: list[str] | None) -> list[str]:
    """A slip in a flag is for the person to see now, not for the model at its first call."""
    from spacebox.model.network import shorthand

    for each in destinations or []:
        try:
            if each != "*":
                shorthand.destination(each)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None
    return destinations or []


def _policy_in(path: str | None) -> dict[str, Any] | None:
    """Read once: the model may have other tools, which can edit that file."""
    from spacebox.client.policy import policies

    if path is None:
        return None
    # Even an empty file stands in place of the template's own policy.
    return {"egress": {}} | policies.read(Path(path))
