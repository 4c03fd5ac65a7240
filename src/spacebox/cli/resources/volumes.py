"""Commands for volumes."""

from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import announce_local_server, mebibytes
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.config import units
from spacebox.model.errors import SpaceboxError
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox import Volume, VolumeInfo

app = typer.Typer(help="Keep files on disks that outlive sandboxes.", no_args_is_help=True)

_SIZE = typer.Option(metavar="SIZE", parser=mebibytes, help="MiB, or as in 512M or 2GiB.")


@app.command()
def create(name: str, size: Annotated[int | None, _SIZE] = None) -> None:
    """Make an empty volume, by default of 10 GiB. It uses only the space that is written."""
    print(volume_class().create(name, size_mib=size).name)


@app.command()
def ls(as_json: JsonFlag = False) -> None:
    """List volumes, and the sandboxes that hold them."""
    found = volume_class().list()
    if as_json:
        print_json(found)
        return
    rows = [
        (
            each.name,
            units.size_text(each.size_mib),
            units.size_text(each.used_bytes / 2**20),
            _holders(each),
            each.created_at,
        )
        for each in found
    ]
    print_table(("NAME", "SIZE", "USED", "HELD BY", "CREATED"), rows)
    for each in found:
        if each.writes_lost_since and each.writes_lost_until:
            since, until = (
                f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
                for time in (each.writes_lost_since, each.writes_lost_until)
            )
            say(f"a node was lost with what it had written to {each.name} from {since} to {until}")


@app.command()
def clone(source: str, name: str, size: Annotated[int | None, _SIZE] = None) -> None:
    """Make an independent copy of a volume that no sandbox is writing."""
    print(volume_class().connect(source).clone(name, size_mib=size).name)


@app.command()
def resize(name: str, size: Annotated[int, _SIZE]) -> None:
    """Grow a volume. A sandbox that is writing it has the space at once."""
    volume_class().connect(name).resize(size)


@app.command()
def rm(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Delete volumes, with their files. Snapshots and forks keep their own copies."""
    failed = False
    for name in names:
        try:
            volume_class().connect(name).delete()
        except SpaceboxError as error:
            say(error.message)
            failed = True
    raise typer.Exit(failed)


def volume_class() -> "type[Volume]":
    from spacebox import Volume

    announce_local_server()
    return Volume


def _holders(volume: "VolumeInfo") -> str | None:
    if volume.holder_count > 1:
        return f"{volume.holder_count} readers"
    return next((f"{sandbox} ({mode})" for sandbox, mode in volume.holders.items()), None)
