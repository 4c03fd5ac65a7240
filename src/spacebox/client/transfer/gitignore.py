"""What .gitignore leaves of a directory. Git itself is asked, so that the two never disagree."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spacebox.model.errors import FailedPreconditionError

_GIT_SECONDS = 300
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# Set inside a hook, where they would point git at another repository.
_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Unignored:
    """Holds relative paths, with slashes. As for git, a directory with no file is not among them.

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
    in_repository = trusted and _is_governed(directory)
    listing = _git(directory, *_LIST) if in_repository else _list_alone(directory)
    for name in filter(None, (each.rstrip("/") for each in listing.split("\0"))):
        yield name
        inner = directory / name
        # Git stops at a submodule, or any other repository, which has rules of its own.
        if inner != directory and os.path.lexists(inner / ".git") and inner.resolve() == inner:
            yield from (f"{name}/{each}" for each in _names(inner, trusted))


def _is_governed(directory: Path) -> bool:
    """Whether it is in a repository that does not ignore it. Naming it outweighs such a rule."""
    places = (directory, *directory.parents)
    top = next((each for each in places if os.path.lexists(each / ".git")), None)
    if top is None or top == directory:
        return top is not None
    return not _git(top, "check-ignore", f"./{directory.relative_to(top).as_posix()}", fine=(0, 1))


def _list_alone(directory: Path) -> str:
    """By the rules inside it, through an empty repository of our own."""
    with tempfile.TemporaryDirectory() as empty:
        _git(Path(empty), "init", "--quiet", "--bare", "--template=")
        rules = directory / ".git/info/exclude"
        more = [f"--exclude-from={rules}"] if rules.resolve() == rules and rules.is_file() else []
        return _git(directory, f"--git-dir={empty}", "--work-tree=.", *_LIST, *more)


def _git(directory: Path, *args: str, fine: tuple[int, ...] = (0,)) -> str:
    # The monitor is the one setting by which a listing runs a program.
    command = ["git", "-C", str(directory), "-c", "core.fsmonitor=", *args]
    env = {name: value for name, value in os.environ.items() if name not in _LOCATORS}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
    except FileNotFoundError:
        problem = "git is not installed on this machine"
    except subprocess.TimeoutExpired:
        problem = f"git took more than {_GIT_SECONDS} s"
    else:
        if done.returncode in fine:
            return os.fsdecode(done.stdout)
        problem = done.stderr.decode(errors="replace").strip()
    raise FailedPreconditionError(f"can't honour .gitignore: {problem}", field="gitignore")
