"""Requests for a sandbox's files, and their results."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FileDetails:
    owner: str
    group: str
    # The path and type after following symbolic links.
    real_path: str
    real_type: str
    # Its extended attributes that start with `user.`.
    attributes: dict[str, str]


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
