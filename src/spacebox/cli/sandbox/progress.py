"""A transfer's progress, on one line of a terminal. A pipe or a log gets none of it."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from spacebox.util.terminal import printable

_REDRAW_SECONDS = 0.1


@contextmanager
def showing(label: str) -> Iterator[Callable[[int, int | None], None] | None]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    drawn_at, width = 0.0, 0

    def draw(text: str) -> None:
        nonlocal width
        with suppress(OSError):  # A terminal that has gone must not fail the transfer.
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            text = text[-max(columns - 1, 1) :]  # A line that wraps can't be drawn over.
            print(f"\r{text:<{width}}\r", end="", file=sys.stderr, flush=True)
            width = len(text)

    def update(done: int, total: int | None) -> None:
        nonlocal drawn_at
        if done == total or time.monotonic() - drawn_at >= _REDRAW_SECONDS:
            drawn_at = time.monotonic()
            share = f" of {total / 2**20:.1f} MiB ({100 * done // total}%)" if total else " MiB"
            draw(f"{printable(label)}: {done / 2**20:.1f}{share}")

    draw(printable(label))
    try:
        yield update
    finally:
        draw("")
