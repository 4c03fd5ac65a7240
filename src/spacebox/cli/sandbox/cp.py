"""The `cp` command, which copies files between this machine and a sandbox or a volume."""

import os
import posixpath
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from spacebox.cli.options import User, sandbox_class
from spacebox.cli.resources.volumes import volume_class
from spacebox.client.files.transfer.download_limits import MAX_BYTES, MAX_ENTRIES
from spacebox.model.errors import InvalidRequestError, NotFoundError
from spacebox.model.ids import without_suffixes
from spacebox.util.terminal import printable

if TYPE_CHECKING:
    from spacebox.client.sync import FileTree

_MIB = 2**20
_REDRAW_SECONDS = 0.1
DEFAULT_MAX_MIB = MAX_BYTES // _MIB

MaxSize = Annotated[
    int, typer.Option(min=1, metavar="MIB", help="The most that one path may bring out.")
]
MaxEntries = Annotated[
    int, typer.Option(min=1, metavar="N", help="The most files that one path may bring out.")
]
Gitignore = Annotated[bool, typer.Option("--gitignore", help="Leave out what git ignores.")]

_REMOTE = re.compile(r"([^:/\\]+):(.*)", re.DOTALL)
_WINDOWS = os.name == "nt"


class DownloadOptions(NamedTuple):
    user: str | None
    gitignore: bool
    max_mib: int
    max_entries: int


def cp(
    source: str,
    destination: str,
    user: User = None,
    gitignore: Gitignore = False,
    max_size: MaxSize = DEFAULT_MAX_MIB,
    max_entries: MaxEntries = MAX_ENTRIES,
) -> None:
    """Copy a file or directory in or out. One side is SANDBOX:PATH, or volume://NAME/PATH.

    As with cp, a destination that is a directory receives the source under its own name. To copy
    only a directory's contents, end the source with /.
    """
    remote_source, remote_destination = remote_sides(source, destination)
    if remote_source and not remote_destination:
        files, path = _connect(*remote_source)
        options = DownloadOptions(
            user=user, gitignore=gitignore, max_mib=max_size, max_entries=max_entries
        )
        copy_out(files, path, destination, options, into_directory=is_local_directory(destination))
    elif remote_destination and not remote_source:
        files, path = _connect(*remote_destination)
        copy_in(
            files, source, path, user, gitignore, into_directory=is_directory(files, path, user)
        )
    else:
        raise InvalidRequestError(
            "exactly one of the two paths must be SANDBOX:PATH or volume://NAME/PATH; "
            "start a local path that has a colon with ./"
        )


def _connect(prefix: str, path: str) -> "tuple[FileTree, str]":
    if prefix == "volume" and path.startswith("//"):
        name, slash, rest = path[2:].partition("/")
        return volume_class().connect(name).files, slash + rest or "/."
    try:
        return sandbox_class().connect(prefix).files, path
    except NotFoundError as error:
        hint = "a volume's path is written volume://NAME/PATH"
        raise NotFoundError(f"{error.message}; {hint}", **error.details) from None


def remote_sides(*texts: str) -> list[tuple[str, str] | None]:
    """Split each SANDBOX:PATH, or give None for a local path.

    If one side has a sandbox's id or a volume, a colon in the other is part of a local file's name.
    """
    found = [None if has_drive(text) else _REMOTE.fullmatch(text) for text in texts]
    ids = [each if each and _is_surely_remote(each[0]) else None for each in found]
    found = ids if any(ids) else found
    return [(each[1], each[2] or ".") if each else None for each in found]


def _is_surely_remote(text: str) -> bool:
    return without_suffixes(text).startswith(("sbx_", "volume://"))


def has_drive(text: str) -> bool:
    return _WINDOWS and re.match("[A-Za-z]:", text) is not None


def copy_in(
    files: "FileTree",
    local: str,
    path: str,
    user: str | None,
    gitignore: bool,
    *,
    into_directory: bool,
) -> None:
    """Upload to `path`, or with `into_directory` to the source's name inside `path`."""
    if into_directory:
        path = posixpath.join(path, _base_name(local.replace(os.sep, "/")))
    with _progress_line(f"copying {local} in") as show:
        files.upload(local, path, user=user, gitignore=gitignore, on_progress=show)


def copy_out(
    files: "FileTree", path: str, local: str, options: DownloadOptions, *, into_directory: bool
) -> None:
    """Download to `local`, or with `into_directory` to the source's name inside `local`."""
    name = _base_name(path) if into_directory else ""
    target = Path(local, name)
    if not (name and target.is_symlink()):
        _download(files, path, target, options)
        return
    # The user didn't name this symlink, and an earlier copy may have planted it, so replace it.
    with tempfile.TemporaryDirectory(prefix=".spacebox-", dir=local) as staging:
        _download(files, path, Path(staging, name), options)
        target.unlink()
        Path(staging, name).rename(target)


def is_local_directory(path: str) -> bool:
    return path.endswith(("/", os.sep)) or os.path.isdir(path)


def is_directory(files: "FileTree", path: str, user: str | None) -> bool:
    if path.endswith("/"):
        return True
    try:
        return files.stat(f"{path}/", user=user).file_type == "directory"
    except (NotFoundError, InvalidRequestError):
        return False


def _download(files: "FileTree", path: str, target: Path, options: DownloadOptions) -> None:
    with _progress_line(f"copying {path} out") as show:
        files.download(
            path,
            target,
            user=options.user,
            gitignore=options.gitignore,
            on_progress=show,
            max_bytes=options.max_mib * _MIB,
            max_entries=options.max_entries,
        )


def _base_name(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


@contextmanager
def _progress_line(label: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """Show a transfer's progress on one line of stderr, if that is a terminal."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    drawn_at, width = 0.0, 0

    def draw(text: str) -> None:
        nonlocal width
        with suppress(OSError):  # A closed terminal must not fail the transfer.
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
