"""A Dockerfile's COPY: gathers files in one stage, and places them in another."""

import glob
import os
import re
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import users
from ..files import trees
from ..files.archives import XATTR, Extractor, Packer, TarUpload
from ..requests import Header, RequestError
from . import modes

_KERNEL_MOUNTS = frozenset({"/dev", "/proc", "/sys"})


def match(args: Header) -> Header:
    paths = [] if args["parents"] else _matching(args["sources"])
    return {"single_file": len(paths) == 1 and not os.path.isdir(paths[0])}


def gather(args: Header, packer: Packer) -> None:
    """`exclude` has regular expressions, each with whether it is an exception."""
    rules = [(re.compile(text, re.DOTALL), is_exception) for text, is_exception in args["exclude"]]
    entries = _with_parents(args["sources"]) if args["parents"] else _entries(args["sources"])
    for path, name in entries:
        if not _is_excluded(name, rules):
            packer.add_one(path, name)


def _entries(patterns: list[str]) -> Iterator[tuple[str, str]]:
    for path in _matching(patterns):
        real = os.path.realpath(path)
        if os.path.isdir(real):
            for name in sorted(os.listdir(real)):
                yield from _tree(os.path.join(real, name), name)
        else:
            yield real if os.path.exists(real) else path, os.path.basename(path)


def _with_parents(sources: list[str]) -> Iterator[tuple[str, str]]:
    """Each source is a directory, `/./`, and a pattern for the paths to keep below that."""
    seen = set()
    for pivot, _, pattern in (source.partition("/./") for source in sources):
        for top in _matching([pivot or "/"]):
            for match in _matching([os.path.join(glob.escape(top), pattern)], recursive=True):
                parts = os.path.relpath(match, top).split("/")
                above = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
                entries = [(os.path.realpath(f"{top}/{name}"), name) for name in above]
                for path, name in (*entries, *_tree(os.path.normpath(match), "/".join(parts))):
                    if name not in seen:
                        seen.add(name)
                        yield path, name


def _tree(top: str, name: str) -> Iterator[tuple[str, str]]:
    return ((path, name + path[len(top) :]) for path in trees.walk(top, _KERNEL_MOUNTS))


def _is_excluded(name: str, rules: list[tuple[re.Pattern[str], bool]]) -> bool:
    """The last rule that matches the name, or a directory above it, decides."""
    parts = name.split("/") if rules else []
    prefixes = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    for pattern, is_exception in reversed(rules):
        if any(map(pattern.fullmatch, prefixes)):
            return not is_exception
    return False


def _matching(patterns: list[str], *, recursive: bool = False) -> list[str]:
    paths = []
    for pattern in patterns:
        absolute = os.path.join("/", pattern)
        found = glob.glob(absolute.replace("[^", "[!"), include_hidden=True, recursive=recursive)
        if not found and not glob.has_magic(pattern):
            raise RequestError("not_found", f"that stage has no {absolute}", resource="path")
        paths += sorted(found)
    return paths


class OwnerKeepingExtractor(Extractor):
    def chown(self, *arguments: Any, **_: Any) -> None:
        member, path = arguments[:2]
        os.lchown(path, member.uid, member.gid)
        # Set attributes after the chown, which clears capabilities.
        for key, value in member.pax_headers.items():
            if key.startswith(XATTR):
                with suppress(OSError):
                    os.setxattr(path, key.removeprefix(XATTR), os.fsencode(value))


def open_placement(dest: str, args: Header) -> TarUpload:
    owner, below = _ids(args["owner"]) if args["owner"] else None, args.get("below")
    may_rename = not dest.endswith("/") and not os.path.isdir(dest)
    if not (below or (args["single_file"] and may_rename)):
        _make_directories(os.path.normpath(dest), owner)

    def target(name: str, *, is_directory: bool = False) -> str:
        name, single = os.path.normpath(name.lstrip("/")), args["single_file"]
        if below:
            single = name == below and not is_directory
            name = os.path.basename(name) if single else os.path.relpath(f"/{name}", f"/{below}")
        if ".." in name.split("/"):
            raise RequestError("invalid_request", f"the archive's {name} leaves the directory")
        return os.path.normpath(dest if single and may_rename else os.path.join(dest, name))

    def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        now = time.time()
        for member in archive:
            path = target(member.name, is_directory=member.isdir())
            if below:
                _make_directories(path if member.isdir() else os.path.dirname(path), owner)
                if member.isdir() and path == os.path.normpath(dest):
                    continue
            member.name = path[1:] or "."
            if member.islnk():
                member.linkname = target(member.linkname)[1:]
            if member.mtime == args["undated"]:
                member.mtime = now
            if owner:
                member.uid, member.gid = owner
            if args["chmod"]:
                member.mode = modes.apply(args["chmod"], member.mode, is_directory=member.isdir())
            yield member

    return TarUpload(OwnerKeepingExtractor, "/", members)


def _ids(owner: str) -> tuple[int, int]:
    user = users.lookup(f"{owner}:{owner}" if owner.isdigit() else owner)
    return user.uid, user.gid


def _make_directories(path: str, owner: tuple[int, int] | None) -> None:
    try:
        trees.make_directories(path, owner or (0, 0))
    except FileExistsError:  # The path is a dangling link, so create its target.
        trees.make_directories(os.path.realpath(path), owner or (0, 0))
