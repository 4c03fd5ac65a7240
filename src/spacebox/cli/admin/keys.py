"""Commands for API keys. They use the database directly, whether or not a server runs."""

from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox.control.accounts.keys import Keys
    from spacebox.store.database import Database

T = TypeVar("T")

app = typer.Typer(help="Manage API keys.", no_args_is_help=True)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="What the key is for.")] = "key",
    org: Annotated[str, typer.Option(help="Its organization, created if new.")] = "default",
    admin: Annotated[
        bool,
        typer.Option("--admin", help="It may manage keys; in `default`, the whole server too."),
    ] = False,
) -> None:
    """Create a key and print it. Only its hash is stored."""
    key, secret = _with_keys(lambda keys: keys.create(org, name, admin=admin))
    say(f"created {key.id} for the organization {key.organization}; it is shown only this once")
    print(secret)


@app.command("ls")
def list_keys(
    org: Annotated[str | None, typer.Option(help="Only this organization's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List keys."""
    found = _with_keys(lambda keys: keys.all(org))
    if as_json:
        print_json(found)
        return
    rows = [
        (
            key.id,
            key.organization,
            key.name,
            "admin" if key.admin else "ordinary",
            _time(key.created_at),
            _time(key.revoked_at),
        )
        for key in found
    ]
    print_table(("ID", "ORGANIZATION", "NAME", "KIND", "CREATED", "REVOKED"), rows)


@app.command()
def revoke(key_id: str) -> None:
    """Revoke a key, at once."""
    _with_keys(lambda keys: keys.revoke(key_id))


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _with_keys(work: "Callable[[Keys], Coroutine[Any, Any, T]]") -> T:
    async def run(database: "Database") -> T:
        from spacebox.control.accounts.keys import Keys

        return await work(Keys(database=database))

    return with_database(run)


def with_database(work: "Callable[[Database], Coroutine[Any, Any, T]]") -> T:
    from spacebox.client.transport.local import require_linux

    require_linux()
    import asyncio

    from spacebox.cli.admin import local_database
    from spacebox.model.audit import Actor
    from spacebox.util.context import ACTOR

    ACTOR.set(Actor("host"))
    with local_database.open_configured() as database:
        return asyncio.run(work(database))
