"""Prints tables and JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from spacebox.util.terminal import printable

# The exit code of `run`, `exec` and `shell` when spacebox fails, and not the guest's command.
SPACEBOX_FAILURE = 125

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(items: Sequence[Any]) -> None:
    objects = [item if isinstance(item, dict) else asdict(item) for item in items]
    print(json.dumps(objects, indent=2, default=datetime.isoformat))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return "-" if value in (None, "") else printable(str(value))
