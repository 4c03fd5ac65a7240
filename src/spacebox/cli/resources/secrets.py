"""Commands for stored secrets. A value is read from standard input, never from an argument."""

import getpass
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import announce_local_server
from spacebox.cli.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    from spacebox import Credential

app = typer.Typer(help="Manage the secrets that the gateway injects.", no_args_is_help=True)

SecretId = Annotated[str, typer.Argument(metavar="ID")]


@app.command()
def create(
    host: Annotated[list[str] | None, typer.Option(help="It may be sent only here.")] = None,
) -> None:
    """Store the value on standard input, and print its id."""
    print(_credentials().create(_value(), hosts=host or None).id)


@app.command("ls")
def list_secrets(as_json: JsonFlag = False) -> None:
    """List secrets, without their values."""
    found = _credentials().list()
    if as_json:
        columns = ("id", "hosts", "created_at", "updated_at")
        print_json([{name: getattr(each, name) for name in columns} for each in found])
    else:
        rows = [(c.id, ",".join(c.hosts or ["any"]), c.created_at, c.updated_at) for c in found]
        print_table(("ID", "HOSTS", "CREATED", "ROTATED"), rows)


@app.command()
def rotate(secret: SecretId) -> None:
    """Replace a secret's value with standard input, for running sandboxes too."""
    _credentials().connect(secret).rotate(_value())


@app.command()
def rm(secret: SecretId) -> None:
    """Delete a secret that no sandbox uses."""
    _credentials().connect(secret).delete()


def _value() -> str:
    return (getpass.getpass("Value: ") if sys.stdin.isatty() else sys.stdin.read(65536)).strip()


def _credentials() -> "type[Credential]":
    from spacebox import Credential

    announce_local_server()
    return Credential
