"""Carries a sandbox's plain directories into a template, and out again at its first boot.

They hold what a layer can't, such as Docker's own whiteouts. So each is saved as a tar, in pieces
that need no room on the disk first.
"""

import io
import os
import tarfile
from typing import Any

from ..files import trees
from ..files.archives import Packer
from .copy import OwnerKeepingExtractor
from .layers import add_marker

_SAVED = "/.spacebox"
_PIECE_BYTES = 8 * 1024 * 1024


class _PieceWriter(io.RawIOBase):
    def __init__(self, layer: Packer, directory: str) -> None:
        self._layer, self._directory, self._count = layer, directory, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = tarfile.TarInfo(f"{self._directory[1:]}/{self._count:08}")
        piece.size, piece.mode = len(data), 0o600
        self._layer.addfile(piece, io.BytesIO(data))
        self._count += 1
        return piece.size


class _PieceReader(io.RawIOBase):
    def __init__(self, directory: str) -> None:
        self._paths = (f"{directory}/{name}" for name in sorted(os.listdir(directory)))
        self._piece = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (size := self._piece.readinto(buffer)) and (path := next(self._paths, None)):
            with open(path, "rb") as file:
                self._piece = io.BytesIO(file.read())
        return size


def save(directories: dict[str, str], layer: Packer) -> None:
    """`directories` maps each one's path in a sandbox to where its files are now."""
    if os.path.isdir(_SAVED):  # The sandbox's own template had saved some.
        add_marker(layer, f"{_SAVED}/.wh..wh..opq")
    for path, source in directories.items():
        if names := sorted(os.listdir(source)):
            with (
                io.BufferedWriter(_PieceWriter(layer, _saved_as(path)), _PIECE_BYTES) as pieces,
                Packer.open(fileobj=pieces, mode="w|") as packer,
                trees.PathShortener() as packer.shorten,
            ):
                for name in names:
                    packer.add_tree(f"{source}/{name}", name)


def restore(directories: dict[str, str]) -> None:
    for path, target in directories.items():
        if os.path.isdir(saved := _saved_as(path)):
            pieces: Any = _PieceReader(saved)
            with OwnerKeepingExtractor.open(fileobj=pieces, mode="r|") as archive:
                archive.extract_tree(target, iter(archive))


def _saved_as(path: str) -> str:
    return f"{_SAVED}/{os.path.basename(path)}"
