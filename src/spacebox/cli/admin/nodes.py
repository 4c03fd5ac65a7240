"""Commands for a cluster's nodes."""

import time
from typing import Annotated, Any

import typer

from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import ConflictError
from spacebox.util.terminal import say

app = typer.Typer(help="See and drain a cluster's nodes.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NODE", help="Its name or its id.")]

_NODES = "/admin/api/v1/nodes"


@app.command("ls")
def list_nodes(as_json: JsonFlag = False) -> None:
    """List nodes."""
    from spacebox.client.transport.api import Api
    from spacebox.client.transport.io import BlockingIo, run_sync

    found = run_sync(Api(BlockingIo(), None, None).list_all(_NODES))
    if as_json:
        print_json(found)
        return
    rows = [
        (
            node["id"],
            node["name"],
            node["state"],
            f"{node['runtime']}/{node['accelerator']}",
            node["live_sandboxes"],
            f"{node['used_vcpu']}/{node['vcpu']}",
            f"{node['used_memory_mib']}/{node['memory_mib']}",
        )
        for node in found
    ]
    print_table(("ID", "NAME", "STATE", "RUNTIME", "LIVE", "VCPU", "MEMORY"), rows)


@app.command()
def drain(
    name: Name, wait: Annotated[bool, typer.Option(help="Wait until it is empty.")] = True
) -> None:
    """Move every sandbox off a node, and place no more there until `resume`."""
    node, reported = _call("POST", name, ":drain"), None
    while wait and (held := node["held_sandboxes"]):
        if node["state"] != "draining":
            raise ConflictError(f"the node is {node['state']}, and still holds {held} sandboxes")
        if held != reported:
            say(f"{held} to go")
            reported = held
        time.sleep(0.5)
        node = _call("GET", node["id"])


@app.command()
def resume(name: Name) -> None:
    """Let a drained node take sandboxes again."""
    _call("POST", name, ":resume")


@app.command()
def rm(name: Name) -> None:
    """Forget a lost node, and give up the sandboxes of which it had the only copy."""
    _call("DELETE", name)


def _call(method: str, name: str, verb: str = "") -> Any:
    from spacebox.client.transport.api import Api, segment
    from spacebox.client.transport.io import BlockingIo, run_sync

    return run_sync(Api(BlockingIo(), None, None).call(method, f"{_NODES}/{segment(name)}{verb}"))
