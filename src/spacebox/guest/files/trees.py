"""Directory trees of any depth: nothing here recurses, or needs a path to fit in PATH_MAX."""

import errno
import os
import shutil
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Self

# These limits apply to everything but removal, which needs no paths.
MAX_DEPTH = 4096
MAX_PATH_BYTES = 30_000
# This many names of 255 bytes fit in PATH_MAX, after a prefix in /proc.
_STEP_LEVELS = 14
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class PathShortener:
    """Turns a path of any length into a short one to the same place, valid until the next call.

    It keeps directories along the way open, and names them through /proc. So a lookup deep in a
    tree costs no more than one near its top.
    """

    def __init__(self) -> None:
        # Open directories, outermost first: a path that ends with a slash, and its descriptor.
        self._open: list[tuple[str, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for directory, fd in self._open:
            if isinstance(error, OSError) and isinstance(error.filename, str):
                error.filename = error.filename.replace(f"/proc/self/fd/{fd}/", directory, 1)
            os.close(fd)

    def __call__(self, path: str) -> str:
        while self._open and not path.startswith(self._open[-1][0]):
            os.close(self._open.pop()[1])
        if not self._open and path.count("/") < _STEP_LEVELS:
            return path
        check_length(path)
        while True:
            directory, fd = self._open[-1] if self._open else ("", None)
            short = f"/proc/self/fd/{fd}/{path[len(directory) :]}" if directory else path
            levels = path[len(directory) :].split("/", _STEP_LEVELS - 1)
            if len(levels) < _STEP_LEVELS:
                return short
            below = len(path) - len(levels[-1])
            fd = os.open(short[: len(short) - len(levels[-1])], os.O_PATH | os.O_DIRECTORY)
            self._open.append((path[:below], fd))


def check_length(path: str) -> None:
    if len(os.fsencode(path)) > MAX_PATH_BYTES or path.count("/") > MAX_DEPTH:
        message = f"a path may have {MAX_DEPTH} levels and {MAX_PATH_BYTES} bytes at most"
        raise OSError(errno.ENAMETOOLONG, message, path)


def walk(top: str, exclude: Container[str] = ()) -> Iterator[str]:
    """Yield `top` and all below it, sorted, parents first, without following links."""
    pending = [top]
    with PathShortener() as shorten:
        while pending:
            if (path := pending.pop()) not in exclude:
                yield path
                if stat.S_ISDIR(os.lstat(short := shorten(path)).st_mode):
                    pending += [f"{path}/{x}" for x in sorted(os.listdir(short), reverse=True)]


def make_directories(path: str, owner: tuple[int, int] | None = None) -> None:
    """Do what `mkdir -p` does, and give the new directories to `owner`."""
    missing = [path]
    with PathShortener() as shorten:
        while True:
            try:
                _make_directory(shorten(missing[-1]), owner)
                break
            except FileNotFoundError:
                parent = os.path.dirname(missing[-1].rstrip("/"))
                if parent in ("", "/"):
                    raise
                missing.append(parent)
        for each in reversed(missing[:-1]):
            _make_directory(shorten(each), owner)


def _make_directory(path: str, owner: tuple[int, int] | None) -> None:
    try:
        os.mkdir(path)
    except OSError:
        if not os.path.isdir(path):
            raise
    else:
        if owner:
            os.chown(path, *owner)


def remove(top: str) -> None:
    """Remove a tree of any depth, by holding one descriptor and climbing back through `..`."""
    fd = os.open(top, _DIRECTORY)
    # For each directory above the open one: its status, and the subdirectories that it still has.
    above: list[tuple[os.stat_result, list[str]]] = []

    def enter(name: str) -> None:
        nonlocal fd
        left, fd = fd, os.open(name, _DIRECTORY, dir_fd=fd)
        os.close(left)

    try:
        names = _remove_files(fd)
        while names or above:
            if names:
                status = os.fstat(fd)
                try:
                    enter(names[-1])
                except FileNotFoundError:
                    names.pop()
                    continue
                above.append((status, names))
                names = _remove_files(fd)
            else:
                status, names = above.pop()
                enter("..")
                if not os.path.samestat(status, os.fstat(fd)):
                    raise OSError(errno.EBUSY, "it was moved while it was being removed")
                with suppress(FileNotFoundError):
                    os.rmdir(names.pop(), dir_fd=fd)
    except OSError as error:
        last = [error.filename] if isinstance(error.filename, str) else []
        error.filename = os.path.join(top, *(each[-1] for _, each in above), *last)
        raise
    finally:
        os.close(fd)
    os.rmdir(top)


def _remove_files(directory: int) -> list[str]:
    """Remove everything but the subdirectories, and return their names."""
    subdirectories = []
    for item in list(os.scandir(directory)):
        if item.is_dir(follow_symlinks=False):
            subdirectories.append(item.name)
        else:
            with suppress(FileNotFoundError):
                os.unlink(item.name, dir_fd=directory)
    return subdirectories


def move(source: str, target: str) -> None:
    """Move a directory to another filesystem. As in a rename, `target` may be an empty one."""
    if f"{os.path.realpath(target)}/".startswith(f"{os.path.realpath(source)}/"):
        raise OSError(errno.EINVAL, "a directory can't be moved into itself", source)
    with suppress(FileNotFoundError):
        os.rmdir(target)
    directories = []
    with PathShortener() as old, PathShortener() as new:
        for path in walk(source):
            copy = target + path[len(source) :]
            if stat.S_ISDIR(os.lstat(old(path)).st_mode):
                os.mkdir(new(copy), 0o700)
                directories.append((path, copy))
            else:
                shutil.copy2(old(path), new(copy), follow_symlinks=False)
        for path, copy in reversed(directories):
            shutil.copystat(old(path), new(copy))
    remove(source)
