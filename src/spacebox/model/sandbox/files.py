"""Requests for a sandbox's files, and their results."""

from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass
from typing import Literal, Protocol

from spacebox.model.operations import IdempotencyKey

# Linux follows at most this many symbolic links in one path.
MAX_LINKS = 40


@dataclass(frozen=True)
class FileDetails:
    owner: str
    group: str
    # The path and type after following symbolic links.
    real_path: str
    real_type: str
    # Its extended attributes that start with `user.`.
    attributes: dict[str, str]
    # The agents of earlier releases don't report these.
    accessed_at: float | None = None
    changed_at: float | None = None
    # The type and permission bits after following symbolic links.
    real_mode: int | None = None


@dataclass(frozen=True)
class FileEntry:
    path: str
    name: str
    file_type: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    modified_at: float
    owner_uid: int
    owner_gid: int
    symlink_target: str | None
    link_count: int
    details: FileDetails | None = None


@dataclass(frozen=True)
class Upload:
    path: str
    user: str | None = None
    append: bool = False
    parents: bool = False
    mode: int | None = None
    tar: bool = False
    # Unless None, they replace its extended attributes that start with `user.`.
    attributes: dict[str, str] | None = None


@dataclass(frozen=True)
class Download:
    path: str
    user: str | None = None
    offset: int = 0
    length: int | None = None
    tar: bool = False


@dataclass(frozen=True)
class Edit:
    path: str
    old: str
    new: str
    replace_all: bool = False
    user: str | None = None


@dataclass(frozen=True)
class Edited:
    """How many times an edit replaced its text, and at which line it first did."""

    replacements: int
    line: int


@dataclass(frozen=True)
class WatchTarget:
    path: str
    recursive: bool = False
    user: str | None = None


FileChange = Literal["created", "modified", "removed", "renamed", "chmod", "unknown"]


@dataclass(frozen=True)
class FileEvents:
    """Changes to watched paths. `lost` means that more arrived than could be kept."""

    events: list[tuple[str, FileChange]]
    lost: bool = False


class SandboxFiles(Protocol):
    """The file operations that a request may call on one sandbox.

    `watch` is left out: a stream must go through a session, which limits it and can revoke it.
    """

    async def stat(self, path: str, user: str | None, *, detailed: bool = False) -> FileEntry: ...

    async def entries(
        self, path: str, user: str | None, depth: int, *, detailed: bool = False
    ) -> list[FileEntry]: ...

    async def mkdir(
        self, path: str, user: str | None, request_key: IdempotencyKey | None, *, parents: bool
    ) -> None: ...

    async def remove(
        self, path: str, user: str | None, request_key: IdempotencyKey | None, *, recursive: bool
    ) -> None: ...

    async def rename(
        self, path: str, to: str, user: str | None, request_key: IdempotencyKey | None
    ) -> None: ...

    async def edit(self, edit: Edit, request_key: IdempotencyKey | None) -> Edited: ...

    async def upload(
        self, upload: Upload, data: AsyncIterable[bytes], request_key: IdempotencyKey | None
    ) -> int:
        """A file changes only once `data` has ended cleanly. Returns the bytes written."""

    def download(self, download: Download) -> AsyncGenerator[bytes, None]: ...

    async def keep_watch(self, name: str, watch: WatchTarget) -> None:
        """Start a watch that keeps its events in the guest until they are polled."""

    async def poll_watch(self, name: str) -> FileEvents: ...

    async def drop_watch(self, name: str) -> None: ...
