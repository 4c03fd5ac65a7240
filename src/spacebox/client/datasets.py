"""Datasets: files that are uploaded once, and mounted in any number of sandboxes."""

import builtins
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar

from spacebox.client.files.transfer.sources import chunks_of
from spacebox.client.results import DatasetInfo, from_json
from spacebox.client.transport.api import Api, segment
from spacebox.client.transport.io import AsyncIo, Io
from spacebox.model.errors import InvalidRequestError

if TYPE_CHECKING:
    from tarfile import TarInfo


class AsyncDataset:
    """Read-only files for `Sandbox.create(datasets={"/data": name})`. No sandbox gets a copy."""

    _io: ClassVar[Io] = AsyncIo()

    @classmethod
    async def upload(
        cls,
        name: str,
        local: str | os.PathLike[str],
        *,
        url: str | None = None,
        token: str | None = None,
    ) -> DatasetInfo:
        """Upload a file, or a directory's contents, as a dataset that every guest user can read.

        It replaces any dataset of that name for sandboxes that are created from now on.
        """
        api = Api(cls._io, url, token)
        with tempfile.TemporaryFile() as tar:
            await api.io.blocking(partial(_pack, Path(local), tar))

            async def send() -> Any:
                tar.seek(0)
                content = chunks_of(tar, api.io)
                return await api.call_once("PUT", _path(name), content=content, slow=True)

            return from_json(DatasetInfo, await api.retrying(send))

    @classmethod
    async def get(
        cls, name: str, *, url: str | None = None, token: str | None = None
    ) -> DatasetInfo:
        """Get a dataset by its name."""
        return from_json(DatasetInfo, await Api(cls._io, url, token).call("GET", _path(name)))

    @classmethod
    async def list(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[DatasetInfo]:
        """List the organization's datasets."""
        return [
            from_json(DatasetInfo, each)
            for each in await Api(cls._io, url, token).list_all("/datasets")
        ]

    @classmethod
    async def delete(cls, name: str, *, url: str | None = None, token: str | None = None) -> None:
        """Delete a dataset. Sandboxes and snapshots that already use it keep it."""
        await Api(cls._io, url, token).call("DELETE", _path(name))


def _path(name: str) -> str:
    return f"/datasets/{segment(name)}"


def _pack(source: Path, file: IO[bytes]) -> None:
    import tarfile

    from spacebox.client.files.transfer.archive import walk

    with tarfile.open(fileobj=file, mode="w") as tar:
        if not source.is_dir():
            tar.add(source.resolve(), source.name, filter=_world_readable)
            return
        for name in walk(source):
            tar.add(source / name, name, recursive=False, filter=_world_readable)


def _world_readable(entry: "TarInfo") -> "TarInfo":
    if entry.isdev():
        raise InvalidRequestError(f"{entry.name} is a device or a pipe, which no dataset holds")
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
