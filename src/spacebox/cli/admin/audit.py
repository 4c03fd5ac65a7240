"""The command that reads the audit trail."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Annotated, Any

import typer

from spacebox.cli import options
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import say

_PAGE_SIZE = 1000
_WHEN = "A duration ago, such as 6h, or a time, such as 2030-01-31T09:00."


def audit(
    action: Annotated[
        str | None, typer.Option(help="Such as sandbox.create, or credential for all of those.")
    ] = None,
    actor: Annotated[str | None, typer.Option(help="Such as key, server or gateway.")] = None,
    key: Annotated[str | None, typer.Option(metavar="ID", help="Done by this key.")] = None,
    sandbox: Annotated[str | None, typer.Option(metavar="ID", help="About this sandbox.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="ID", help="About this credential, key or template.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help=_WHEN)] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A time in the same form as --since.")
    ] = None,
    org: Annotated[str | None, typer.Option(help="Another organization's; operator only.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most to show. 0 is all.")] = 100,
    as_json: JsonFlag = False,
) -> None:
    """Show who did what, the newest first. This needs an admin key."""
    query = {"action": action, "actor": actor, "key_id": key, "sandbox_id": sandbox}
    query |= {"target": target, "since": _parse_time(since), "until": _parse_time(until)}
    events = _events(org, query, min(limit + 1, _PAGE_SIZE) if limit else _PAGE_SIZE)
    found = list(islice(events, limit or None))
    if as_json:
        print_json(found)
    else:
        header = "TIME", "ACTION", "BY", "SANDBOX", "TARGET", "DETAILS"
        print_table(header, list(map(_row, found)))
    if next(events, None):
        say(f"these are the newest {limit}; --limit 0 shows all")


def _events(org: str | None, query: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    from spacebox.client.transport.api import Api, segment
    from spacebox.client.transport.io import BlockingIo, run_sync

    api, cursor = Api(BlockingIo(), None, None), None
    path = f"/admin/api/v1/organizations/{segment(org)}/audit" if org else "/admin/api/v1/audit"
    while True:
        page = run_sync(api.call("GET", path, query=query | {"limit": size, "cursor": cursor}))
        yield from page["data"]
        if not (cursor := page["next_cursor"]):
            return


def _parse_time(text: str | None) -> str | None:
    """Parse a time or a duration ago. A time with no zone is local, like those we print."""
    if text is None:
        return None
    try:
        if "-" in text:
            return datetime.fromisoformat(text).astimezone(UTC).isoformat()
        return (datetime.now(UTC) - timedelta(seconds=options.seconds(text) or 0)).isoformat()
    except (ValueError, OverflowError):
        raise InvalidRequestError(f"{text!r} is no time. {_WHEN}") from None


def _row(event: dict[str, Any]) -> tuple[object, ...]:
    details = " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in event["details"].items()
    )
    who = event["key_id"] or event["actor"]
    when = datetime.fromisoformat(event["time"])
    return when, event["action"], who, event["sandbox_id"], event["target"], details
