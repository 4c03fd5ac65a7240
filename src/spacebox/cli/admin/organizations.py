"""Commands for organizations and their limits. They use the database directly."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spacebox.cli.admin.keys import with_database
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox.control.accounts.organizations import Organizations
    from spacebox.store.database import Database

app = typer.Typer(help="Manage organizations and their limits.", no_args_is_help=True)

_QUOTAS = ("sandboxes", "vcpu", "memory_mib", "storage_mib")


def _limit(what: str) -> Any:
    return typer.Option(metavar="N|none", help=what)


Sandboxes = Annotated[str | None, _limit("Sandboxes, in any state.")]
Vcpu = Annotated[str | None, _limit("vCPUs of the sandboxes that have a VM.")]
Memory = Annotated[str | None, _limit("Memory of the sandboxes that have a VM.")]
Storage = Annotated[
    str | None, _limit("Disks, volumes, snapshots, datasets, templates and the build cache.")
]
Rate = Annotated[str | None, _limit("On each API replica.")]
Burst = Annotated[str | None, _limit("Requests at once; by default, a second's worth.")]


@app.command()
def create(
    name: str,
    sandboxes: Sandboxes = None,
    vcpu: Vcpu = None,
    memory_mib: Memory = None,
    storage_mib: Storage = None,
    requests_per_second: Rate = None,
    burst: Burst = None,
) -> None:
    """Create an organization. It has only the limits that are given."""
    limits = _parse_limits(sandboxes, vcpu, memory_mib, storage_mib, requests_per_second, burst)
    with_database(lambda database: _service(database).create(name, limits))
    say(f"created {name}; for its first key: spacebox keys create --admin --org {name}")


@app.command("set")
def set_limits(
    name: str,
    sandboxes: Sandboxes = None,
    vcpu: Vcpu = None,
    memory_mib: Memory = None,
    storage_mib: Storage = None,
    requests_per_second: Rate = None,
    burst: Burst = None,
) -> None:
    """Change the limits that are given; `none` lifts one."""
    limits = _parse_limits(sandboxes, vcpu, memory_mib, storage_mib, requests_per_second, burst)
    if not limits:
        raise InvalidRequestError("give at least one limit; --help lists them")
    with_database(lambda database: _service(database).set_limits(name, limits))


@app.command("ls")
def list_organizations(as_json: JsonFlag = False) -> None:
    """List organizations, with their use and their limits."""

    async def read(database: "Database") -> list[dict[str, Any]]:
        service = _service(database)
        return [
            asdict(each) | {"usage": asdict(await service.usage(each))}
            for each in await service.all()
        ]

    found = with_database(read)
    if as_json:
        print_json(found)
        return
    header = ("NAME", *map(str.upper, _QUOTAS), "REQUESTS/S", "BURST")
    print_table(header, [_row(each["name"], each["usage"], each["limits"]) for each in found])


def _row(name: str, usage: dict[str, int], limits: dict[str, Any]) -> list[object]:
    used = (usage[q] if limits[q] is None else f"{usage[q]}/{limits[q]}" for q in _QUOTAS)
    return [name, *used, limits["requests_per_second"], limits["burst"]]


def _parse_limits(*texts: str | None) -> dict[str, float | None]:
    """Parse the limit flags, given in the order in which the commands declare them."""
    limits: dict[str, float | None] = {}
    for name, text in zip((*_QUOTAS, "requests_per_second", "burst"), texts, strict=True):
        if text is None:
            continue
        kind, what = (float, "number") if name == "requests_per_second" else (int, "whole number")
        try:
            limits[name] = None if text == "none" else kind(text)
        except ValueError:
            raise InvalidRequestError(
                f"--{name.replace('_', '-')} takes a {what}, or none"
            ) from None
    return limits


def _service(database: "Database") -> "Organizations":
    from spacebox.control.accounts.organizations import Organizations

    return Organizations(database=database)
