"""The jailed program that turns a base and layers into one tar, on its standard output.

It sees none of the server's files. It asks for each by name, and receives a descriptor.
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
from spacebox.images.oci.budget import ImageBudget
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.layouts import Layer
from spacebox.images.oci.streams import DigestReader, FileSlice, Stream
from spacebox.images.oci.tar_reader import Spool, TarReader
from spacebox.images.oci.tree import Tree
from spacebox.model.errors import InvalidRequestError

JOB = "/job.json"
ARCHIVE = "archive"
FILES_FD, SPOOL_FD, REPORT_FD = 3, 4, 5


@dataclass(frozen=True)
class Job:
    """What to flatten. Standard input holds the base's tar, or nothing."""

    source: Literal["layers", "archive", "download"]
    architecture: str
    max_mib: int
    max_entries: int
    # For "layers": how many there are. Their files are named 0, 1 and so on.
    layers: int = 0
    # For "download": the manifest's digest.
    digest: str = ""
    # False for a plain tar, in which `.wh.` names are ordinary files.
    whiteouts: bool = True


class _FileSource:
    """Gets input files from the server. Opening one closes the previous one."""

    def __init__(self) -> None:
        self._server = socket.socket(fileno=FILES_FD)
        self._fds: list[int] = []

    def open(self, name: str) -> FileSlice:
        for fd in self._fds:
            os.close(fd)
        self._server.send(name.encode())
        self._fds = socket.recv_fds(self._server, 1, 1)[1]
        if not self._fds:
            raise InvalidRequestError(f"the image lacks its file {name}")
        return FileSlice(self._fds[0], 0, os.fstat(self._fds[0]).st_size)


class _Flattener:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._budget = ImageBudget(job.max_mib, job.max_entries)
        self._spool = Spool(SPOOL_FD)
        self._tree = Tree(self._budget, whiteouts=job.whiteouts)

    def run(self) -> ImageConfig:
        config, layers = self._find_layers()
        with open(0, "rb", streams.CHUNK) as base:
            self._add_tar(base)
        # Limit stored bytes too, or a blob that unpacks to nothing could be read 1000 times.
        stored = self._budget.fresh_copy()
        for number, layer in enumerate(layers, 1):
            try:
                file = layer.open()
                stored.spend_bytes(file.size)
                self._add_layer(file, layer)
            except InvalidRequestError as error:
                message = f"layer {number}: {error.message}"
                raise InvalidRequestError(message, **error.details) from None
        # If mksquashfs has exited, it reports its own error.
        with suppress(BrokenPipeError), open(1, "wb", streams.CHUNK) as output:
            tar_writer.write(self._tree.walk(), self._spool.fd, output)
        return config

    def _find_layers(self) -> tuple[ImageConfig, Sequence[Layer]]:
        job, files = self._job, _FileSource()
        if job.source == "layers":
            layers = [Layer(partial(files.open, str(n))) for n in range(job.layers)]
            return ImageConfig.parse(None), layers
        if job.source == "download":
            image = layouts.in_download(files.open, job.digest, job.architecture)
        else:
            try:
                archive = Archive(files.open(ARCHIVE), self._spool, self._budget.fresh_copy())
            except InvalidRequestError as error:
                message = f"the archive: {error.message}"
                raise InvalidRequestError(message, **error.details) from None
            image = layouts.in_archive(archive, job.architecture)
        return image.config, image.layers

    def _add_layer(self, file: FileSlice, layer: Layer) -> None:
        checks: list[DigestReader] = []

        def verified(source: Stream, digest: str | None) -> Stream:
            if digest is None:
                return source
            checks.append(DigestReader(source, digest))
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
                self._spool.store(reader, member)


def main() -> None:
    job = Job(**json.loads(Path(JOB).read_bytes()))
    try:
        report = {"config": _Flattener(job).run().section()}
    except InvalidRequestError as error:
        report = {"refusal": {"message": error.message, **error.details}}
    with open(REPORT_FD, "w") as file:
        json.dump(report, file)
    os._exit(0)  # Freeing a large tree takes seconds.
