"""A Dockerfile's COPY: gathers files in one stage, and places them in another."""

import glob
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import users
from ..requests import Header, RequestError
from . import trees
from .archives import XATTR, Extractor, Packer, TarUpload

_KERNEL_MOUNTS = frozenset({"/dev", "/proc", "/sys"})


def match(args: Header) -> Header:
    paths = _matching(args["sources"])
    return {"single_file": len(paths) == 1 and not os.path.isdir(paths[0])}


def gather(patterns: list[str], packer: Packer) -> None:
    for path in _matching(patterns):
        real = os.path.realpath(path)
        if os.path.isdir(real):
            for name in sorted(os.listdir(real)):
                packer.add_tree(os.path.join(real, name), name, _KERNEL_MOUNTS)
        else:
            packer.add_one(real if os.path.exists(real) else path, os.path.basename(path))


def _matching(patterns: list[str]) -> list[str]:
    paths = []
    for pattern in patterns:
        absolute = os.path.join("/", pattern)
        found = sorted(glob.glob(absolute.replace("[^", "[!"), include_hidden=True))
        if not found and not glob.has_magic(pattern):
            raise RequestError("not_found", f"that stage has no {absolute}", resource="path")
        paths += found
    return paths


class _OwnerKeepingExtractor(Extractor):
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
        for member in archive:
            path = target(member.name, is_directory=member.isdir())
            if below:
                _make_directories(path if member.isdir() else os.path.dirname(path), owner)
                if member.isdir() and path == os.path.normpath(dest):
                    continue
            member.name = path[1:] or "."
            if member.islnk():
                member.linkname = target(member.linkname)[1:]
            if owner:
                member.uid, member.gid = owner
            if args["mode"] is not None:
                member.mode = args["mode"]
            yield member

    return TarUpload(_OwnerKeepingExtractor, "/", members)


def _ids(owner: str) -> tuple[int, int]:
    user = users.lookup(f"{owner}:{owner}" if owner.isdigit() else owner)
    return user.uid, user.gid


def _make_directories(path: str, owner: tuple[int, int] | None) -> None:
    try:
        trees.make_directories(path, owner or (0, 0))
    except FileExistsError:  # The path is a dangling link, so create its target.
        trees.make_directories(os.path.realpath(path), owner or (0, 0))
