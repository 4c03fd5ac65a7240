"""Packs what a build step changed as an OCI layer, by scanning the overlay's upper directory."""

import os
import stat
import tarfile
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..files import trees
from ..files.archives import Packer
from ..net.trust_paths import ANCHOR, JAVA_TRUSTSTORE

# The kernel's filesystems, and the files that each sandbox writes for itself.
_EXCLUDED = frozenset(
    {"/dev", "/proc", "/sys", ANCHOR, JAVA_TRUSTSTORE}
    | {f"/etc/{name}" for name in ("hostname", "hosts", "machine-id", "resolv.conf")}
)


class _Entry(NamedTuple):
    kind: int
    version: tuple[int, int, int]
    # Set if a directory's content no longer comes from the same place in the template.
    origin: bytes = b""


_WHITEOUT = _Entry(kind=0, version=(0, 0, 0))


class LayerTracker:
    def __init__(self, upper_directory: Callable[[], str]) -> None:
        self._upper_directory = upper_directory
        self._seen: dict[str, _Entry] = {}

    def mark(self) -> None:
        """Start a new layer, which will hold what changes from now on."""
        self._seen = self._scan()

    def pack(self, packer: Packer) -> None:
        before = self._seen
        self.mark()
        after = self._seen
        changed = {path for path in before | after if before.get(path) != after.get(path)}
        for path in list(changed):
            parent = os.path.dirname(path)
            while parent != "/" and parent not in changed:
                changed.add(parent)
                parent = os.path.dirname(parent)
        done: str | None = None  # The subtree that needs no more entries.
        for path in sorted(changed, key=lambda each: each.split("/")):
            if done and path.startswith(done):
                continue
            now, done = after.get(path, _WHITEOUT), f"{path}/"
            if now is _WHITEOUT:
                directory, name = os.path.split(path)
                add_marker(packer, os.path.join(directory, f".wh.{name}"))
            elif now.origin != before.get(path, _WHITEOUT).origin and now.kind == stat.S_IFDIR:
                packer.add_tree(path, path[1:], _EXCLUDED)
                add_marker(packer, f"{path}/.wh..wh..opq")
            else:
                packer.add_one(path, path[1:])
                done = None if now.kind == stat.S_IFDIR else done

    def _scan(self) -> dict[str, _Entry]:
        upper, found, pending = self._upper_directory(), {}, [""]
        with trees.PathShortener() as shorten:
            while pending:
                directory = pending.pop()
                for item in list(os.scandir(shorten(upper + directory))):
                    path = f"{directory}/{item.name}"
                    if path not in _EXCLUDED:
                        with suppress(FileNotFoundError):
                            found[path] = entry = _describe(item)
                            if entry.kind == stat.S_IFDIR:
                                pending.append(path)
        return found


def _describe(item: os.DirEntry[str]) -> _Entry:
    status = item.stat(follow_symlinks=False)
    kind, origin = stat.S_IFMT(status.st_mode), b""
    if kind == stat.S_IFCHR and status.st_rdev == 0:
        return _WHITEOUT
    if kind == stat.S_IFDIR:
        for name in ("trusted.overlay.opaque", "trusted.overlay.redirect"):
            with suppress(OSError):
                origin += os.getxattr(item.path, name) + b"\0"
    return _Entry(kind, (status.st_ino, status.st_ctime_ns, status.st_size), origin)


def add_marker(packer: Packer, path: str) -> None:
    packer.addfile(tarfile.TarInfo(path[1:]))
