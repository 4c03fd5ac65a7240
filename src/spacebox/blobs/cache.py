"""This machine's shared files, as hard links. Every method blocks.

Each has a sidecar file that describes it. The sidecar's mtime records the last use. The file's own
mtime must stay as it is, because a change there means that the file was written to.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from spacebox.blobs.manifest import Content
from spacebox.host import files

Identity = tuple[int, int, int, int]

_SIDECAR = ".json"
_MAX_INDEXED = 4096


class _Sidecar(BaseModel):
    identity: Identity
    content: Content


def identity(path: Path) -> Identity:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Cache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._known: dict[Identity, Content] = {}

    def content_of(self, path: Path) -> Content | None:
        """Return a file's description if it was read or fetched before, under any name."""
        with self._lock:
            return self._index().get(identity(path))

    def keep(self, path: Path, content: Content) -> None:
        files.sync(path)
        with self._lock:
            kept = self._path(content, path.stat().st_mode & 0o777)
            if not self._use(kept):
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                _remove(kept)
                files.link_or_copy(path, kept)
                files.sync(kept)
                sidecar = _Sidecar(identity=identity(kept), content=content).model_dump_json()
                files.write_atomic(kept.with_suffix(_SIDECAR), sidecar.encode(), durable=False)
            self._index()[identity(path)] = content

    def link(self, content: Content, mode: int, target: Path) -> bool:
        """False if it is not here."""
        with self._lock:
            if not self._use(kept := self._path(content, mode)):
                return False
            files.link_or_copy(kept, target)
        files.sync(target)
        return True

    def forget(self, path: Path) -> None:
        """Drop a file that is damaged, although its times may not show that."""
        with self._lock, suppress(FileNotFoundError):
            if content := self._index().pop(identity(path), None):
                for kept in self._directory.glob(f"{content.digest}-???"):
                    _remove(kept)

    def trim(self, limit_bytes: int) -> None:
        with self._lock:
            spare = []
            for path in self._directory.glob("*"):
                if path.suffix:  # A sidecar, or half of one.
                    if not path.with_suffix("").exists():
                        path.unlink(missing_ok=True)
                elif (status := path.stat()).st_nlink == 1:
                    used = 0
                    with suppress(FileNotFoundError):
                        used = path.with_suffix(_SIDECAR).stat().st_mtime_ns
                    spare.append((used, path, status.st_blocks * 512))
            for _, path, size in sorted(spare, reverse=True):
                if (limit_bytes := limit_bytes - size) < 0:
                    _remove(path)

    def _index(self) -> dict[Identity, Content]:
        if not 0 < len(self._known) < _MAX_INDEXED:
            sidecars = filter(None, map(_read, self._directory.glob(f"*{_SIDECAR}")))
            self._known = {sidecar.identity: sidecar.content for sidecar in sidecars}
        return self._known

    def _path(self, content: Content, mode: int) -> Path:
        return self._directory / f"{content.digest}-{mode:03o}"  # Links have one mode.

    def _use(self, kept: Path) -> bool:
        sidecar = _read(kept.with_suffix(_SIDECAR))
        # Not the device's number, which may change at a reboot.
        if sidecar is None or not kept.exists() or sidecar.identity[1:] != identity(kept)[1:]:
            return False
        now = time.time_ns()
        os.utime(kept.with_suffix(_SIDECAR), ns=(now, now))
        return True


def _read(sidecar: Path) -> _Sidecar | None:
    try:
        return _Sidecar.model_validate_json(sidecar.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _remove(kept: Path) -> None:
    kept.with_suffix(_SIDECAR).unlink(missing_ok=True)
    files.unlink(kept)
