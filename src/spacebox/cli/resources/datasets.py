"""Commands for datasets."""

from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import announce_local_server
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import InvalidRequestError

if TYPE_CHECKING:
    from spacebox import Dataset

app = typer.Typer(help="Upload files once, for many sandboxes to read.", no_args_is_help=True)

DatasetMounts = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME[:PATH]", help="Mount it read-only, by default at /data/NAME."),
]


def mounts_from(flags: list[str] | None) -> dict[str, str]:
    mounts: dict[str, str] = {}
    for flag in flags or []:
        name, _, path = flag.partition(":")
        if mounts.setdefault(path or f"/data/{name}", name) != name:
            raise InvalidRequestError(f"--dataset {flag}: another dataset is mounted there")
    return mounts


@app.command()
def upload(name: str, source: Annotated[str, typer.Argument(metavar="FILE|DIRECTORY")]) -> None:
    """Make a dataset, or replace it for the sandboxes that are created from now on."""
    print(_datasets().upload(name, source).name)


@app.command()
def ls(as_json: JsonFlag = False) -> None:
    """List datasets."""
    found = _datasets().list()
    if as_json:
        print_json(found)
    else:
        rows = [(each.name, each.size_bytes, each.created_at) for each in found]
        print_table(("NAME", "BYTES", "CREATED"), rows)


@app.command()
def rm(name: str) -> None:
    """Delete a dataset. Sandboxes and snapshots that have it keep it."""
    _datasets().delete(name)


def _datasets() -> "type[Dataset]":
    from spacebox import Dataset

    announce_local_server()
    return Dataset
