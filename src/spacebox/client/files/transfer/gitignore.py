"""Finds the files that .gitignore does not exclude. It asks git, so the two never disagree."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spacebox.model.errors import FailedPreconditionError

_GIT_SECONDS = 300
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# Git sets these in hooks, where they would point it at another repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Unignored:
    """The relative paths that git does not ignore. As in git, empty directories are left out.

    A repository that a guest wrote is not `trusted`: its settings can name programs to run.
    """

    def __init__(self, directory: Path, *, trusted: bool) -> None:
        self._names = set(_names(directory.resolve(), trusted))
        for name in list(self._names):
            self._names.update(map(str, PurePosixPath(name).parents))

    def __contains__(self, name: object) -> bool:
        repository, found, _ = f"/{name}/".partition("/.git/")
        if found:
            return not repository or repository[1:] in self._names
        return name in self._names


def _names(directory: Path, trusted: bool) -> Iterator[str]:
    in_repository = trusted and _is_in_repository(directory)
    listing = _git(directory, *_LIST) if in_repository else _list_without_repository(directory)
    for name in filter(None, (each.rstrip("/") for each in listing.split("\0"))):
        yield name
        inner = directory / name
        # Git stops at a submodule, or any other repository, which has rules of its own.
        if inner != directory and os.path.lexists(inner / ".git") and inner.resolve() == inner:
            yield from (f"{name}/{each}" for each in _names(inner, trusted))


def _is_in_repository(directory: Path) -> bool:
    """Return whether a repository holds it and doesn't ignore it. If ignored, it stands alone."""
    places = (directory, *directory.parents)
    top = next((each for each in places if os.path.lexists(each / ".git")), None)
    if top is None or top == directory:
        return top is not None
    return not _git(
        top, "check-ignore", f"./{directory.relative_to(top).as_posix()}", ok_codes=(0, 1)
    )


def _list_without_repository(directory: Path) -> str:
    """List files by the directory's own ignore rules, using an empty temporary repository."""
    with tempfile.TemporaryDirectory() as empty:
        _git(Path(empty), "init", "--quiet", "--bare", "--template=")
        rules = directory / ".git/info/exclude"
        more = [f"--exclude-from={rules}"] if rules.resolve() == rules and rules.is_file() else []
        return _git(directory, f"--git-dir={empty}", "--work-tree=.", *_LIST, *more)


def _git(directory: Path, *args: str, ok_codes: tuple[int, ...] = (0,)) -> str:
    # core.fsmonitor is the only setting that makes a listing run a program.
    command = ["git", "-C", str(directory), "-c", "core.fsmonitor=", *args]
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
    except FileNotFoundError:
        problem = "git is not installed on this machine"
    except subprocess.TimeoutExpired:
        problem = f"git took more than {_GIT_SECONDS} s"
    else:
        if done.returncode in ok_codes:
            return os.fsdecode(done.stdout)
        problem = done.stderr.decode(errors="replace").strip()
    raise FailedPreconditionError(f"can't honour .gitignore: {problem}", field="gitignore")
