"""What `spacebox run` takes into its sandbox before the command, and out of it afterwards."""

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


class Route(NamedTuple):
    local: str
    guest: str
    # Where `local` led before the guest had any say.
    real: Path


def copies_from(flags: list[str] | None) -> list[Route]:
    routes = []
    for flag in flags or []:
        local, _, guest = flag.rpartition(":")  # The local side keeps its colons, as in C:\src.
        if not local or not guest or (len(local) == 1 and cp.has_drive(flag)):
            raise InvalidRequestError(f"--copy {flag}: write LOCAL:GUEST, as in .:/app")
        routes.append(route := _route(local, guest))
        if not os.path.exists(route.local):
            raise InvalidRequestError(f"--copy {flag}: there is no {local} here")
    return routes


def outs_from(flags: list[str] | None) -> list[Route]:
    """A destination that can't be written is refused now, before there is any work to lose."""
    routes = []
    for flag in flags or []:
        guest, _, local = flag.partition(":")
        if not local or not guest or cp.has_drive(flag):
            raise InvalidRequestError(f"--out {flag}: write GUEST:LOCAL, as in /app/dist:dist")
        routes.append(route := _route(local, guest))
        path = Path(route.local).absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if nearest != path and not nearest.is_dir():
            raise InvalidRequestError(f"--out {flag}: {nearest} is not a directory")
        if not os.access(nearest, os.W_OK):
            raise InvalidRequestError(f"--out {flag}: {nearest} is not writable")
    for route in routes:
        _check_for_planted_links(route, routes)
    return routes


def load(box: "Sandbox", copies: list[Route], user: str | None, gitignore: bool) -> str | None:
    """Returns where the first directory went."""
    for local, guest, _ in copies:
        by_name = not os.path.isdir(local) and cp.is_directory(box, guest, user)
        cp.copy_in(box, local, guest, user, gitignore, by_name=by_name)
    return next((each.guest for each in copies if os.path.isdir(each.local)), None)


def unload(box: "Sandbox", outs: list[Route], workdir: str | None, how: cp.Outward) -> bool:
    """Returns whether all came. One that fails is reported, and does not hold up the rest."""
    whole = True
    for route in outs:
        local, guest, _ = route
        path = guest if guest[:2] in ("~", "~/") else posixpath.join(workdir or "", guest)
        try:
            _check_for_planted_links(route, outs)
            _bring_out(box, path, local, how)
        except (SpaceboxError, OSError) as error:
            say(f"--out {guest}:{local}: {error}")
            whole = False
    return whole


def _bring_out(box: "Sandbox", path: str, local: str, how: cp.Outward) -> None:
    """The flag's spelling says what goes where. If the guest could, it would make a file that was
    asked for into a directory, whose contents would overwrite that file's neighbours.
    """
    if os.path.basename(local) in ("", ".", "..") or Path(local) == Path.home():
        cp.copy_out(box, path, local, how, by_name=not path.endswith("/"))
    elif os.path.isdir(local) and not cp.is_directory(box, path, how.user):
        cp.copy_out(box, path, local, how, by_name=True)
        message = f"it is a file, and is now in {local}; to ask for that safely, write {local}/"
        raise InvalidRequestError(message)
    else:
        cp.copy_out(box, path, local, how, by_name=False)


def _route(local: str, guest: str) -> Route:
    local = os.path.expanduser(local)  # A shell leaves a ~ after a colon alone.
    return Route(local, guest, Path(os.path.realpath(local)))


def _check_for_planted_links(route: Route, outs: list[Route]) -> None:
    """A link within another --out's destination may be a guest's, from this run or an earlier."""
    path = Path(route.local).absolute()
    planted = any(
        Path(os.path.realpath(step.parent)).is_relative_to(other.real)
        for step in (path, *path.parents)
        if step.is_symlink()
        for other in outs
    )
    if planted or Path(os.path.realpath(path)) != route.real:
        raise ForbiddenError(f"{route.local} leads through a link that a sandbox may have made")
