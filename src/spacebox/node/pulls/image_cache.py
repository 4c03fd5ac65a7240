"""The files of pulled images: layers, converted images, and what each tag last named.

Each organization has its own. All can be fetched again, so the least recently used are deleted
once they take more than `image_cache_mib`, with the images' base snapshots.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.images.cache import Cache, key_of, owner_folder
from spacebox.model.templates.builds import PULLED
from spacebox.model.templates.references import ImagePull
from spacebox.node.storage.base_snapshots import folder_prefix


class Lookup(BaseModel):
    """What a registry last said of a reference."""

    digest: str
    confirmed_at: float
    # When it was last asked, and why it did not answer then.
    asked_at: float
    warning: str | None = None


@dataclass(frozen=True)
class ImageCache:
    paths: Paths
    max_file_mib: int
    _in_use: Counter[str] = field(default_factory=Counter)
    # The folders that another thread is about to delete, unless it finds them pinned.
    _evicting: set[Path] = field(default_factory=set)

    @property
    def images(self) -> ArtifactCache:
        return ArtifactCache(self.paths.pulled_images)

    def blobs(self, owner: str) -> Cache:
        return Cache(self.paths.pulled_blobs / owner_folder(owner), self.max_file_mib)

    @staticmethod
    def key(owner: str, digest: str) -> str:
        return f"{PULLED}{owner_folder(owner)}-{digest.partition(':')[2]}"

    def lookup(self, pull: ImagePull) -> Lookup | None:
        with suppress(FileNotFoundError, ValidationError):
            found = Lookup.model_validate_json((path := self._lookup_file(pull)).read_bytes())
            os.utime(path)
            return found
        return None

    def remember(self, pull: ImagePull, lookup: Lookup) -> None:
        (path := self._lookup_file(pull)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_atomic(path, lookup.model_dump_json().encode(), durable=False)

    @contextmanager
    def pinned(self, key: str) -> Iterator[Path | None]:
        """Keep an image and its base snapshots. Yields its folder, if it is here."""
        self._in_use[key] += 1
        try:
            yield None if self.images.directory / key in self._evicting else self.images.find(key)
        finally:
            self._in_use.subtract([key])
            if not self._in_use[key]:
                del self._in_use[key]

    def trim(self, limit_bytes: int) -> None:
        """Delete the least recently used files until the rest fit. Blocks."""
        blobs = self.paths.pulled_blobs.glob("*/[!.]*")
        bases = self._bases_of(PULLED)
        entries = _measured([*blobs, *self.paths.pulled_images.glob("[!.]*"), *bases])
        held = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if held > limit_bytes and self._remove(path):
                held -= size

    def clear(self, owner: str) -> int:
        """Delete all that an organization has here, and return its size. Blocks."""
        prefix = self.key(owner, "")
        images, blobs = self.paths.pulled_images.glob(f"{prefix}*"), self.blobs(owner).directory
        entries = _measured([*blobs.glob("*"), *images, *self._bases_of(prefix)])
        return sum(size for _, size, path in entries if self._remove(path))

    def drop_bases(self, key: str) -> None:
        """For an image that is converted again, which may give other bytes. Blocks."""
        ArtifactCache(self.paths.bases).remove(self._bases_of(key))

    def _bases_of(self, key_prefix: str) -> list[Path]:
        return list(self.paths.bases.glob(f"{folder_prefix(key_prefix)}*"))

    def _remove(self, path: Path) -> bool:
        self._evicting.add(path)
        try:
            pinned = tuple(self._in_use)
            if path.name.startswith((*pinned, *map(folder_prefix, pinned))):
                return False
            if path.is_dir():
                ArtifactCache(path.parent).remove([path])
            else:
                files.unlink(path)
            return True
        finally:
            self._evicting.discard(path)

    def _lookup_file(self, pull: ImagePull) -> Path:
        username = pull.login[0] if pull.login else None
        return self.blobs(pull.owner).directory / f"{key_of(pull.reference, username)}.json"


def _measured(paths: list[Path]) -> list[tuple[float, int, Path]]:
    """Return the time of last use and the allocated size of each file or folder."""
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            parts = [path, *path.iterdir()] if path.is_dir() else [path]
            size = sum(each.stat().st_blocks for each in parts) * 512
            found.append((path.stat().st_mtime, size, path))
    return found
