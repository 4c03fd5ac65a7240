"""Copies files into the sandbox of `spacebox run` before its command, and out afterwards."""

import os
import posixpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from spacebox.cli.sandbox import cp
from spacebox.model.errors import ForbiddenError, InvalidRequestError, SpaceboxError
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox import Sandbox

Copy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LOCAL:GUEST",
        help="Copy a file, or a directory's contents, in first. The command starts in the first "
        "directory that is copied.",
    ),
]
Out = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GUEST:LOCAL",
        help="Copy a file, or a directory's contents, out afterwards, even if the command fails.",
    ),
]
CopyGitignore = Annotated[
    bool, typer.Option("--gitignore", help="Leave what git ignores out of each --copy.")
]
OutGitignore = Annotated[
    bool, typer.Option("--out-gitignore", help="Leave what git ignores out of each --out.")
]


class PathPair(NamedTuple):
    local: str
    guest: str
    # `local` with its symlinks resolved, before the guest could plant any.
    real: Path


def copies_from(flags: list[str] | None) -> list[PathPair]:
    pairs = []
    for flag in flags or []:
        local, _, guest = flag.rpartition(":")  # The local side keeps its colons, as in C:\src.
        if not local or not guest or (len(local) == 1 and cp.has_drive(flag)):
            raise InvalidRequestError(f"--copy {flag}: write LOCAL:GUEST, as in .:/app")
        pair = _path_pair(local, guest)
        pairs.append(pair)
        if not os.path.exists(pair.local):
            raise InvalidRequestError(f"--copy {flag}: there is no {local} here")
    return pairs


def outs_from(flags: list[str] | None) -> list[PathPair]:
    """Parse the --out flags. Reject an unwritable destination now, before any work can be lost."""
    pairs = []
    for flag in flags or []:
        guest, _, local = flag.partition(":")
        if not local or not guest or cp.has_drive(flag):
            raise InvalidRequestError(f"--out {flag}: write GUEST:LOCAL, as in /app/dist:dist")
        pair = _path_pair(local, guest)
        pairs.append(pair)
        path = Path(pair.local).absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if nearest != path and not nearest.is_dir():
            raise InvalidRequestError(f"--out {flag}: {nearest} is not a directory")
        if not os.access(nearest, os.W_OK):
            raise InvalidRequestError(f"--out {flag}: {nearest} is not writable")
    for pair in pairs:
        _check_for_planted_links(pair, pairs)
    return pairs


def upload_all(
    box: "Sandbox", copies: list[PathPair], user: str | None, gitignore: bool
) -> str | None:
    """Upload each --copy, and return the guest path of the first directory."""
    for local, guest, _ in copies:
        into_directory = not os.path.isdir(local) and cp.is_directory(box.files, guest, user)
        cp.copy_in(box.files, local, guest, user, gitignore, into_directory=into_directory)
    return next((each.guest for each in copies if os.path.isdir(each.local)), None)


def download_all(
    box: "Sandbox", outs: list[PathPair], workdir: str | None, options: cp.DownloadOptions
) -> bool:
    """Download each --out, going on after a failure. Return whether all succeeded."""
    succeeded = True
    for pair in outs:
        local, guest, _ = pair
        path = guest if guest[:2] in ("~", "~/") else posixpath.join(workdir or "", guest)
        try:
            _check_for_planted_links(pair, outs)
            _download(box, path, local, options)
        except (SpaceboxError, OSError) as error:
            say(f"--out {guest}:{local}: {error}")
            succeeded = False
    return succeeded


def _download(box: "Sandbox", path: str, local: str, options: cp.DownloadOptions) -> None:
    """Download one --out, letting the flag's spelling decide where files go.

    If the guest decided, it could turn a requested file into a directory, whose contents would
    overwrite that file's neighbours.
    """
    if os.path.basename(local) in ("", ".", "..") or Path(local) == Path.home():
        cp.copy_out(box.files, path, local, options, into_directory=not path.endswith("/"))
    elif os.path.isdir(local) and not cp.is_directory(box.files, path, options.user):
        cp.copy_out(box.files, path, local, options, into_directory=True)
        message = f"it is a file, and is now in {local}; to ask for that safely, write {local}/"
        raise InvalidRequestError(message)
    else:
        cp.copy_out(box.files, path, local, options, into_directory=False)


def _path_pair(local: str, guest: str) -> PathPair:
    local = os.path.expanduser(local)  # A shell doesn't expand a ~ after a colon.
    return PathPair(local, guest, Path(os.path.realpath(local)))


def _check_for_planted_links(pair: PathPair, outs: list[PathPair]) -> None:
    """Reject a path through a symlink in any --out's destination: a guest may have made it."""
    path = Path(pair.local).absolute()
    planted = any(
        Path(os.path.realpath(step.parent)).is_relative_to(other.real)
        for step in (path, *path.parents)
        if step.is_symlink()
        for other in outs
    )
    if planted or Path(os.path.realpath(path)) != pair.real:
        raise ForbiddenError(f"{pair.local} leads through a link that a sandbox may have made")
