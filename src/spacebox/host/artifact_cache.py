"""A cache of build results: immutable folders, added atomically, with their checksums."""

import fcntl
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spacebox.host import files
from spacebox.host.checksums import folders


def cache_key(name: str, *inputs: object) -> str:
    """Return a folder name that changes whenever the build's inputs do."""
    return f"{name}-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]}"


class ArtifactCache:
    """A directory of cached folders that several processes can share safely.

    A cache with a `source` gets missing folders from there and keeps its own links to the files,
    so a home still works after the shared cache is deleted.
    """

    def __init__(self, directory: Path, source: "ArtifactCache | None" = None) -> None:
        self.directory = directory
        self._source = source

    def contains(self, key: str) -> bool:
        return (self.directory / key).is_dir()

    def find(self, key: str) -> Path | None:
        folder = self.directory / key
        if folder.is_dir():
            return folder
        return self._source.find(key) if self._source else None

    def folders(self) -> list[Path]:
        """List the folders, least recently used first."""
        found = []
        for folder in self.directory.glob("[!.]*"):
            with suppress(FileNotFoundError):  # It has just been evicted.
                found.append((folder.stat().st_mtime, folder))
        return [folder for _, folder in sorted(found)]

    def get(self, key: str, build: Callable[[Path], None]) -> Path:
        """Return the verified folder for `key`. If needed, `build` fills it while others wait.

        A damaged folder stays in place until its replacement is complete.
        """
        folder = self.directory / key
        if self._is_intact(folder):
            os.utime(folder)
            return folder
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked(key):
            if not self._is_intact(folder):
                self._add(folder, build)
        return folder

    def rebuild(self, key: str, build: Callable[[Path], None]) -> None:
        """Replace a folder, here and at the source, once its replacement is complete."""
        if self._source:
            self._source.rebuild(key, build)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked(key):
            self._add(self.directory / key, build)

    def remove(self, folders: Collection[Path]) -> None:
        for folder in folders:
            with self._locked(folder.name):
                if folder.is_dir():
                    # Avoid `_scratch` here: a full disk has no space for a new directory.
                    folder.rename(self.directory / f".{folder.name}.partial-{uuid.uuid4()}")
                self._remove_partial(folder.name)

    def discard(self, key: str) -> None:
        """Remove a folder, here and at the source."""
        if (folder := self.directory / key).is_dir():
            self.remove([folder])
        if self._source:
            self._source.discard(key)

    def keep_newest(self, count: int, ignored: tuple[str, ...] = ()) -> None:
        """Folders whose names have an `ignored` prefix neither count nor go."""
        self.remove([each for each in self.folders() if not each.name.startswith(ignored)][:-count])
        if self._source:
            self._source.keep_newest(count, ignored)

    @staticmethod
    def _is_intact(folder: Path) -> bool:
        return folder.is_dir() and not folders.faults(folder)

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        """Lock a key. Lock files are deleted with their folders, so retry if ours was."""
        path = self.directory / f".{key}.lock"
        while True:
            with path.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not os.fstat(file.fileno()).st_nlink:
                    continue
                try:
                    yield
                finally:
                    if not self.contains(key):
                        path.unlink(missing_ok=True)
                return

    def _add(self, folder: Path, build: Callable[[Path], None]) -> None:
        self._remove_partial(folder.name)
        scratch = self._scratch(folder.name)
        try:
            if self._source:
                for file in self._source.get(folder.name, build).glob("[!.]*"):
                    files.link_or_copy(file, scratch / file.name)
            else:
                build(scratch)
            for file in scratch.iterdir():
                if (mode := file.stat().st_mode & 0o777) not in (0o444, 0o555):
                    file.chmod(0o555 if mode & 0o100 else 0o444)
                files.sync(file)
            if not self._source:
                folders.record(scratch)
            files.sync(scratch)
            if folder.is_dir():
                folder.rename(self._scratch(folder.name))
            scratch.rename(folder)
            files.sync(self.directory)
        finally:
            self._remove_partial(folder.name)

    def _scratch(self, key: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory, prefix=f".{key}.partial-"))

    def _remove_partial(self, key: str) -> None:
        """Remove what a killed builder left. The caller holds the key's lock."""
        for leftover in self.directory.glob(f".{key}.partial-*"):
            files.remove_tree(leftover)
