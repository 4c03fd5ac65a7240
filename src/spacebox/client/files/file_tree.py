"""Reads, writes and transfers the files of a sandbox or a volume."""

import builtins
import io
import os
import posixpath
import shutil
import stat
import tempfile
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from spacebox.client.files.transfer.download_limits import MAX_BYTES, MAX_ENTRIES, DownloadLimits
from spacebox.client.files.transfer.sources import Data, DataSource, Meter, OnProgress, chunks_of
from spacebox.client.results import FileInfo, from_json
from spacebox.client.transport.api import Api, idempotency_header
from spacebox.model.errors import ConflictError, InvalidRequestError, NotFoundError, SpaceboxError
from spacebox.model.sandbox.files import MAX_LINKS

LocalPath = str | os.PathLike[str]

_DOWNLOAD_ATTEMPTS = 5
_UNMETERED = Meter()


class AsyncFileTree:
    """What the files of a sandbox and of a volume have in common."""

    def __init__(self, api: Api, owner_path: str) -> None:
        self._api = api
        self._owner_path = owner_path
        self._path = f"{owner_path}/files"

    async def read_bytes(
        self, path: str, *, length: int | None = None, user: str | None = None
    ) -> bytes:
        """Read a whole file as bytes, or only its first `length` bytes."""
        buffer = io.BytesIO()
        if length is None:
            await self._get(buffer, path=path, user=user, format="file")
            return buffer.getvalue()
        if length < 0:
            raise InvalidRequestError("length must be 0 or more", field="length")
        async with aclosing(self.stream(path, user=user)) as chunks:
            async for chunk in chunks:
                buffer.write(chunk[: length - buffer.tell()])
                if buffer.tell() == length:
                    break
        return buffer.getvalue()

    async def read_text(
        self, path: str, *, encoding: str = "utf-8", user: str | None = None
    ) -> str:
        """Read a whole file as text."""
        return (await self.read_bytes(path, user=user)).decode(encoding)

    async def stream(self, path: str, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """Read a file in chunks, without holding all of it in memory."""
        query = {"path": path, "user": user, "format": "file"}
        async with AsyncExitStack() as stack:
            chunks = await self._api.retrying(
                lambda: stack.enter_async_context(
                    self._api.open("GET", self._path, query=query, slow=True)
                )
            )
            async for chunk in chunks:
                yield chunk

    async def write(
        self,
        path: str,
        data: DataSource,
        *,
        append: bool = False,
        mode: int | None = None,
        user: str | None = None,
    ) -> int:
        """Write text, bytes, an open file or an iterable to a file, creating its parents.

        `user` owns the directories that are created, even one such as /app.
        The file changes only if all of `data` arrives. Returns the number of bytes.
        """
        octal = None if mode is None else f"{mode:03o}"
        return await self._put(data, path=path, user=user, append=append, mode=octal)

    async def upload(
        self,
        local: LocalPath,
        path: str,
        *,
        user: str | None = None,
        gitignore: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Copy a local file to `path`, or a local directory's contents into `path`.

        `user` owns the files and any directories that are created, even one such as /app.
        `gitignore` skips what git ignores. `on_progress` gets the bytes so far and the total.
        """
        from spacebox.client.files.transfer import archive

        source = Path(local)
        if source.is_dir():
            with tempfile.TemporaryFile() as tar:
                await self._api.io.blocking(partial(archive.pack, source, tar, gitignore=gitignore))
                meter = Meter(on_progress, tar.tell())
                tar.seek(0)
                await self._put(tar, meter, path=path, user=user, format="tar")
            return
        with source.open("rb") as file:
            status = os.fstat(file.fileno())
            meter = Meter(on_progress, status.st_size if stat.S_ISREG(status.st_mode) else None)
            mode = f"{stat.S_IMODE(status.st_mode):03o}"
            await self._put(file, meter, path=path, user=user, mode=mode)

    async def download(
        self,
        path: str,
        local: LocalPath,
        *,
        user: str | None = None,
        gitignore: bool = False,
        on_progress: OnProgress | None = None,
        max_bytes: int = MAX_BYTES,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        """Copy a file to `local`, or a directory's contents into `local`, and never outside it.

        `gitignore` skips what the directory's own .gitignore files name. `on_progress` gets the
        bytes so far and the total, which for a directory is None until the last call.
        """
        from spacebox.client.files.transfer import archive

        target, limits = Path(local), DownloadLimits(max_bytes, max_entries)
        entry = await self._stat_target(path, user)
        if entry.file_type != "directory":
            meter = Meter(on_progress, total=entry.size_bytes or None, limits=limits)
            mode = entry.mode & 0o777 if entry.file_type == "file" else 0o600
            await self._download_file(path, target, user, mode, meter)
            return
        if target.exists() and not target.is_dir():
            raise ConflictError(f"{path} is a directory, but {target} is not")
        with tempfile.TemporaryFile() as tar:
            meter = Meter(on_progress, limits=limits)
            await self._get(tar, meter, path=path, user=user, format="tar")
            tar.seek(0)
            unpack = partial(archive.unpack, tar, target, limits, gitignore=gitignore)
            await self._api.io.blocking(unpack)

    async def stat(self, path: str, *, user: str | None = None) -> FileInfo:
        """Describe a file or directory. A symbolic link is not followed."""
        return from_json(FileInfo, (await self._call("stat", path=path, user=user))["entry"])

    async def list(
        self, path: str = ".", *, depth: int = 1, user: str | None = None
    ) -> builtins.list[FileInfo]:
        """List a directory's entries, down to `depth` levels."""
        listing = await self._call("list", path=path, depth=depth, user=user)
        return [from_json(FileInfo, entry) for entry in listing["entries"]]

    async def mkdir(self, path: str, *, parents: bool = True, user: str | None = None) -> None:
        """Create a directory for `user`, even one such as /app, and by default its parents."""
        await self._call("mkdir", path=path, parents=parents, user=user)

    async def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        """Remove a file or an empty directory, or with `recursive` a whole tree."""
        await self._call("remove", path=path, recursive=recursive, user=user)

    async def rename(self, old_path: str, new_path: str, *, user: str | None = None) -> None:
        """Rename or move a file or directory."""
        await self._call("rename", old_path=old_path, new_path=new_path, user=user)

    async def _call(self, verb: str, **body: Any) -> Any:
        path = f"{self._path}:{verb}"
        return await self._api.call(
            "POST", path, body=body, headers=idempotency_header(), slow=True
        )

    async def _stat_target(self, path: str, user: str | None) -> FileInfo:
        """Follow symlinks and describe the target, or the last link if it dangles, as in /proc."""
        entry = await self.stat(path, user=user)
        with suppress(NotFoundError):
            for _ in range(MAX_LINKS):
                if not entry.symlink_target:
                    break
                path = posixpath.join(posixpath.dirname(path) or ".", entry.symlink_target)
                entry = await self.stat(path, user=user)
        return entry

    async def _put(self, data: DataSource, meter: Meter = _UNMETERED, **query: Any) -> int:
        headers = idempotency_header()
        start = data.tell() if isinstance(data, io.IOBase) and data.seekable() else None

        async def attempt() -> int:
            if isinstance(data, io.IOBase) and start is not None:
                data.seek(start)
            content = meter.count(chunks_of(data, self._api.io))
            options = {"content": content, "query": query, "headers": headers, "slow": True}
            return int((await self._api.call_once("PUT", self._path, **options))["bytes_written"])

        repeatable = isinstance(data, Data) or start is not None
        return await (self._api.retrying(attempt) if repeatable else attempt())

    async def _get(self, sink: IO[bytes], meter: Meter = _UNMETERED, **query: Any) -> None:
        attempts = 0

        async def attempt() -> None:
            nonlocal attempts
            if attempts == _DOWNLOAD_ATTEMPTS:
                raise SpaceboxError(f"the download of {query['path']} broke off {attempts} times")
            sink.seek(0)  # Start again, since the file may have changed.
            sink.truncate()
            async with self._api.open("GET", self._path, query=query, slow=True) as chunks:
                attempts += 1
                async for chunk in meter.count(chunks):
                    sink.write(chunk)

        await self._api.retrying(attempt)

    async def _download_file(
        self, path: str, target: Path, user: str | None, mode: int, meter: Meter
    ) -> None:
        if target.exists() and not target.is_file():  # Write directly into a device or a pipe.
            with target.open("wb") as file:
                async with aclosing(self.stream(path, user=user)) as chunks:
                    async for chunk in meter.count(chunks):
                        file.write(chunk)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_symlink():  # Write through a symlink, once the whole file has arrived.
            with tempfile.TemporaryFile() as buffered:
                await self._get(buffered, meter, path=path, user=user, format="file")
                buffered.seek(0)
                with open(target, "wb", opener=partial(os.open, mode=mode)) as file:
                    await self._api.io.blocking(partial(shutil.copyfileobj, buffered, file))
            return
        partial_file = target.with_name(f".spacebox-{uuid.uuid4().hex[:12]}")
        try:
            with open(partial_file, "xb", opener=partial(os.open, mode=0o600)) as file:
                await self._get(file, meter, path=path, user=user, format="file")
            if target.exists():  # Keep the read and write bits, and let only readers execute it.
                old = target.stat().st_mode
                mode = (old & 0o666) | (mode & ((old & 0o444) >> 2))
            partial_file.chmod(mode)
            partial_file.replace(target)
        finally:
            partial_file.unlink(missing_ok=True)
