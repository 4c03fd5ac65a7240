"""Commands for warm pools."""

from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import Disk, Memory, Vcpu, announce_local_server
from spacebox.cli.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    from spacebox import Pools

app = typer.Typer(help="Keep VMs warm, so that creates are quick.", no_args_is_help=True)


@app.command("set")
def set_pool(
    size: int,
    max_size: Annotated[
        int | None, typer.Option(help="Let it grow with demand, up to this.")
    ] = None,
    template: Annotated[str, typer.Option(help="The template to start from.")] = "seed",
    vcpu: Vcpu = None,
    memory: Memory = None,
    disk: Disk = None,
) -> None:
    """Set the pool for a template and a shape, and print its id."""
    sdk = _pools()
    pool = sdk.set(size, template, max_size=max_size, vcpu=vcpu, memory_mib=memory, disk_mib=disk)
    print(pool.id)


@app.command("ls")
def list_pools(as_json: JsonFlag = False) -> None:
    """List pools."""
    found = _pools().list()
    if as_json:
        print_json(found)
    else:
        rows = [
            (
                p.id,
                p.template_name,
                p.vcpu,
                p.memory_mib,
                p.ready_slots,
                p.min_ready_slots,
                p.max_ready_slots,
            )
            for p in found
        ]
        print_table(("ID", "TEMPLATE", "VCPU", "MEMORY", "READY", "MIN", "MAX"), rows)


@app.command()
def rm(pool: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Delete a pool, and the VMs that wait in it."""
    _pools().delete(pool)


def _pools() -> "type[Pools]":
    from spacebox import Pools

    announce_local_server()
    return Pools
