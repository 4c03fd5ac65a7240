"""Asks what has changed in a sandbox's files."""

from collections.abc import Sequence
from dataclasses import dataclass

from spacebox.client import arguments
from spacebox.client.results import SnapshotInfo, from_json
from spacebox.client.transport.api import Api


@dataclass(frozen=True)
class Changes:
    """The absolute paths of files and symbolic links. It is false if none has changed."""

    added: list[str]
    changed: list[str]
    deleted: list[str]
    # Whether more have changed than these lists can hold.
    truncated: bool
    # The mounts that could not be compared.
    skipped: list[str]
    # Only if it was asked for.
    diff: str | None

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.deleted)


class AsyncChanges:
    """The methods of a sandbox's `files` that compare them with an earlier version."""

    _api: Api
    _path: str

    async def changes(
        self,
        since: str | SnapshotInfo | None = None,
        path: str = "/",
        *,
        exclude: str | Sequence[str] = (),
        diff: bool = False,
        binary: bool = True,
    ) -> Changes:
        """List the files in `path` that were added, changed or deleted since a snapshot.

        `since` is a snapshot, its id or its label. None means the create, or for a fork, the fork.
        `exclude` has patterns, as in a .gitignore file. With `diff`, the result has one too.
        """
        body = {
            "since": None if since is None else arguments.snapshot_id(since),
            "path": path,
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude),
            "diff": diff,
            "binary": binary,
        }
        reply = await self._api.call("POST", f"{self._path}:changes", body=body, slow=True)
        return from_json(Changes, reply)

    async def diff(
        self,
        since: str | SnapshotInfo | None = None,
        path: str = "/",
        *,
        exclude: str | Sequence[str] = (),
        binary: bool = True,
    ) -> str:
        """Return the `changes` as a patch for `git apply` or `patch -p1`, to be run in `path`.

        It leaves out `.git`. Without `binary`, binary and very large files are only named.
        """
        found = await self.changes(since, path, exclude=exclude, diff=True, binary=binary)
        return found.diff or ""
