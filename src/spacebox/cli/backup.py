"""`spacebox backup` and `spacebox restore`."""

import os
import signal
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.output import say
from spacebox.client import local
from spacebox.model.errors import HostError

if TYPE_CHECKING:
    from spacebox.backup.index import Index


def backup(
    file: Annotated[Path, typer.Argument(help="Where to write it. It will hold secrets.")],
) -> None:
    """Copy this host's database, keys, templates, snapshots and sandboxes at rest to one file.

    The server may be running. A running sandbox is covered only by its last snapshot.
    """
    local.require_linux()
    from spacebox.backup import taking
    from spacebox.cli import config
    from spacebox.model.settings import Settings

    paths, settings = config.load()
    _clean_up_when_ended()
    taken = taking.take(paths, settings, _named(file))
    _describe(taken.index, taken.warnings)
    variables = (f"SPACEBOX_{name.upper()}" for name in Settings.model_fields)
    if given := [name for name in variables if os.environ.get(name, "").strip()]:
        say(f"settings in variables are not in the backup: {', '.join(given)}")
    say(f"wrote {file}: {_summary(taken.index)}. It holds secrets")


def restore(
    file: Annotated[Path, typer.Argument(help="What `spacebox backup` wrote.")],
    check: Annotated[
        bool, typer.Option("--check", help="Only verify the file, and say what it holds.")
    ] = False,
) -> None:
    """Fill a new home, SPACEBOX_HOME, from a backup."""
    local.require_linux()
    from spacebox.backup import keys, restoring
    from spacebox.cli import config
    from spacebox.store import survey

    with restoring.opened(_named(file)) as reader:
        index = reader.index
        if check:
            reader.verify()
            _describe(index, [])
            say(f"{file} is whole: {_summary(index)}, as of {_time(index.created_at)}")
            return
        paths, settings = config.load()
        _clean_up_when_ended()
        _describe(index, restoring.restore(reader, paths, settings))
    try:  # Again, since the backup has brought its own settings.
        if warning := keys.lacking(*config.load(), survey.of(paths.database)):
            say(warning)
    except HostError as error:
        say(f"before the server can start: {error.message}")
    say(f"restored {paths.home}: {_summary(index)}, as of {_time(index.created_at)}")


def _named(file: Path) -> Path:
    if str(file) == "-":
        raise HostError("a backup is a file, and can't be a stream; name one")
    return file


def _clean_up_when_ended() -> None:
    """As Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _describe(index: "Index", warnings: list[str]) -> None:
    for fate in index.sandboxes:
        who = f"{fate.id} ({fate.name})" if fate.name else fate.id
        if fate.snapshot_time is not None:
            when = _time(fate.snapshot_time)
            say(f"{who} {fate.why}: it is restored from its snapshot {fate.snapshot_id} of {when}")
        elif fate.source == "nothing":
            say(f"{who} {fate.why} and had no snapshot: its disk is NOT in the backup")
    for warning in warnings:
        say(warning)


def _summary(index: "Index") -> str:
    from spacebox.backup.index import SNAPSHOTS
    from spacebox.model.values import MIB

    count = Counter(fate.source for fate in index.sandboxes)
    return (
        f"{index.stored_bytes / MIB:.0f} MiB; snapshots: {len(index.folders_in(SNAPSHOTS))}; "
        f"sandboxes: {count['itself']} whole, {count['snapshot']} from a snapshot, "
        f"{count['nothing']} with no disk"
    )


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
