"""The jailed program that turns a base and layers into one tar, on its standard output.

It sees none of the server's files. It asks for each by name, and is lent a descriptor.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from spacebox.images.oci import entries, layouts, streams, tar_writer
from spacebox.images.oci.archive import Archive
from spacebox.images.oci.budget import Budget
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.layouts import Layer
from spacebox.images.oci.streams import Stream, Verified, Window
from spacebox.images.oci.tar_reader import Spool, TarReader
from spacebox.images.oci.tree import Tree
from spacebox.model.errors import InvalidRequestError

JOB = "/job.json"
ARCHIVE = "archive"
LENDER_FD, SPOOL_FD, REPORT_FD = 3, 4, 5


@dataclass(frozen=True)
class Job:
    """Standard input holds the base's tar, or nothing."""

    source: Literal["layers", "archive", "download"]
    architecture: str
    max_mib: int
    max_entries: int
    # For "layers", which are named by their numbers.
    layers: int = 0
    # For "download": that of its manifest.
    digest: str = ""
    # False for a plain tar, which is no image's layer.
    whiteouts: bool = True


class _Borrower:
    """Holds one file at a time."""

    def __init__(self) -> None:
        self._lender = socket.socket(fileno=LENDER_FD)
        self._held: list[int] = []

    def open(self, name: str) -> Window:
        for fd in self._held:
            os.close(fd)
        self._lender.send(name.encode())
        self._held = socket.recv_fds(self._lender, 1, 1)[1]
        if not self._held:
            raise InvalidRequestError(f"the image lacks its file {name}")
        return Window(self._held[0], 0, os.fstat(self._held[0]).st_size)


class _Flattener:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._budget = Budget(job.max_mib, job.max_entries)
        self._spool = Spool(SPOOL_FD)
        self._tree = Tree(self._budget, whiteouts=job.whiteouts)

    def run(self) -> ImageConfig:
        config, layers = self._find()
        with open(0, "rb", streams.CHUNK) as base:
            self._add_tar(base)
        # Or one blob that unpacks to nothing could be listed, and read, a thousand times.
        stored = self._budget.afresh()
        for number, layer in enumerate(layers, 1):
            try:
                file = layer.open()
                stored.spend_bytes(file.size)
                self._add_layer(file, layer)
            except InvalidRequestError as error:
                message = f"layer {number}: {error.message}"
                raise InvalidRequestError(message, **error.details) from None
        # If the reader has gone, it says why.
        with suppress(BrokenPipeError), open(1, "wb", streams.CHUNK) as output:
            tar_writer.write(self._tree.walk(), self._spool.fd, output)
        return config

    def _find(self) -> tuple[ImageConfig, Sequence[Layer]]:
        job, borrower = self._job, _Borrower()
        if job.source == "layers":
            layers = [Layer(partial(borrower.open, str(n))) for n in range(job.layers)]
            return ImageConfig.parse(None), layers
        if job.source == "download":
            image = layouts.in_download(borrower.open, job.digest, job.architecture)
        else:
            try:
                archive = Archive(borrower.open(ARCHIVE), self._spool, self._budget.afresh())
            except InvalidRequestError as error:
                message = f"the archive: {error.message}"
                raise InvalidRequestError(message, **error.details) from None
            image = layouts.in_archive(archive, job.architecture)
        return image.config, image.layers

    def _add_layer(self, file: Window, layer: Layer) -> None:
        checks: list[Verified] = []

        def verified(source: Stream, digest: str | None) -> Stream:
            if digest is None:
                return source
            checks.append(Verified(source, digest))
            return checks[-1]

        tar = streams.decompressed(verified(file, layer.digest), file.compression)
        same = layer.diff_id == layer.digest and not file.compression
        self._add_tar(tar if same else verified(tar, layer.diff_id))
        for each in checks:
            each.check()

    def _add_tar(self, tar: Stream) -> None:
        self._tree.begin_layer()
        reader = TarReader(tar, self._budget)
        for member in reader:
            self._tree.apply(member.path, member.inode)
            if member.inode.kind == entries.FILE:
                self._spool.keep(reader, member)


def main() -> None:
    job = Job(**json.loads(Path(JOB).read_bytes()))
    try:
        report = {"config": _Flattener(job).run().section()}
    except InvalidRequestError as error:
        report = {"refusal": {"message": error.message, **error.details}}
    with open(REPORT_FD, "w") as file:
        json.dump(report, file)
    os._exit(0)  # Freeing a large tree takes seconds.
