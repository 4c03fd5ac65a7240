"""API keys. These commands work on the home's database, whether or not its server runs."""

from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from spacebox.cli.output import JsonFlag, print_json, print_table, say

if TYPE_CHECKING:
    from spacebox.control.keys import Keys

T = TypeVar("T")

app = typer.Typer(help="Manage this host's API keys.", no_args_is_help=True)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="What the key is for.")] = "key",
    org: Annotated[str, typer.Option(help="Its organization, created if new.")] = "default",
) -> None:
    """Create a key and print it. Only its hash is stored."""
    key, secret = _with_keys(lambda keys: keys.create(org, name))
    say(f"created {key.id} for the organization {key.organization}; it is shown only this once")
    print(secret)


@app.command("ls")
def list_keys(as_json: JsonFlag = False) -> None:
    """List keys."""
    found = _with_keys(lambda keys: keys.all())
    if as_json:
        print_json(found)
        return
    rows = [
        (key.id, key.organization, key.name, _time(key.created_at), _time(key.revoked_at))
        for key in found
    ]
    print_table(("ID", "ORGANIZATION", "NAME", "CREATED", "REVOKED"), rows)


@app.command()
def revoke(key_id: str) -> None:
    """Revoke a key, at once."""
    _with_keys(lambda keys: keys.revoke(key_id))


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _with_keys(work: "Callable[[Keys], Coroutine[Any, Any, T]]") -> T:
    from spacebox.client.local import require_linux

    require_linux()
    import asyncio

    from spacebox.cli import config
    from spacebox.control.keys import Keys
    from spacebox.store.database import Database

    paths, _ = config.load()
    paths.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with Database.open(paths.database) as database:
        return asyncio.run(work(Keys(database)))
