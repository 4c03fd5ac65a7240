"""Reads every stored file and compares it with its checksum. It is safe beside a running server."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.host.checksums import folders, hashing, verify
from spacebox.host.checksums.verify import Checksums, Faults
from spacebox.model.errors import FailedPreconditionError
from spacebox.model.templates.builds import DATASET
from spacebox.node.integrity import links, unrecorded
from spacebox.node.integrity.links import BOOT_ANYWAY, CONTENT_FILES
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import DISK, DISKS
from spacebox.node.storage.snapshot_format import MANIFEST, SUSPENDED, Manifest
from spacebox.runtime import drivers

_CACHE_FOLDERS = ("images", "programs", "bases")
_BUILD_CACHE = "build-cache"
_ATTEMPTS = 3
_FOLDERS_AT_ONCE = 4
# A folder that stays as it is for this long is not in the middle of an operation.
_SETTLE_SECONDS = 0.2


@dataclass(frozen=True)
class Damage:
    folder: Path
    name: str
    problem: str

    def __str__(self) -> str:
        return f"{self.folder / self.name} {self.problem}"

    @property
    def rebuildable(self) -> bool:
        return self.folder.parent.name in (*_CACHE_FOLDERS, _BUILD_CACHE)

    @property
    def fix(self) -> str:
        put_back = "put a sound copy of the file in its place, from a backup"
        if self.rebuildable:
            return "spacebox setup"
        if self.folder.parent.name == "templates":
            is_dataset = self.folder.name.startswith(DATASET)
            again = "upload the dataset" if is_dataset else "build the template"
            return f"{again} again and delete the old one, or {put_back}"
        if self.folder.parent.name != "sandboxes":
            return f"{put_back}, or `spacebox snapshot rm {self.folder.name}`"
        if Path(self.name).name in DISKS:
            return f"roll {self.folder.name} back to a snapshot, or {put_back}"
        if self.name in CONTENT_FILES:
            return (
                f"{put_back}; or to rescue its files, `touch {self.folder / BOOT_ANYWAY}` and "
                f"`spacebox start {self.folder.name}`"
            )
        start = f"`spacebox start {self.folder.name}`"
        return f"{put_back}; or stop it if it runs, and {start}, which keeps only its disk"


def rebuildable_folders(paths: Paths) -> list[Path]:
    caches = [root / name for root in (paths.home, paths.cache) for name in _CACHE_FOLDERS]
    return _inside(*caches, paths.build_cache, paths.pulled_images)


def all_folders(paths: Paths) -> list[Path]:
    return rebuildable_folders(paths) + _inside(paths.templates, paths.snapshots, paths.sandboxes)


def scan(wanted: Iterable[Path]) -> list[Damage]:
    return Scanner().scan(wanted)


class Scanner:
    """Finds damaged files. It reads each once, however many names it has."""

    def __init__(self) -> None:
        self._readings: dict[tuple[int, ...], Future[str]] = {}

    def scan(self, wanted: Iterable[Path]) -> list[Damage]:
        """Blocks. Each is a folder such as `all_folders` lists."""
        with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as threads:
            found = dict(threads.map(lambda folder: (folder, self._inspect(folder)), wanted))
        suspects = [folder for folder in found if found[folder][1]]
        for _ in range(_ATTEMPTS):
            if suspects:
                time.sleep(_SETTLE_SECONDS)
            # These were being woken, replaced or deleted.
            changed = [folder for folder in suspects if found[folder][0] != _version(folder)]
            found |= {folder: self._inspect(folder) for folder in changed}
            suspects = [folder for folder in changed if found[folder][1]]
        return [
            Damage(folder, name, fault)
            for folder, (_, faults) in found.items()
            for name, fault in faults.items()
        ]

    def _inspect(self, folder: Path) -> tuple[tuple[int, ...] | None, Faults]:
        if (version := _version(folder)) is None:
            return None, {}
        if folder.parent.name == "sandboxes":
            return version, self._sandbox(folder)
        if folder.parent.name == "snapshots":
            return version, self._saved(folder, with_links=True)
        if folder.parent.name == _BUILD_CACHE:
            names = [path.name for path in folder.glob("[0-9a-f]" * 64)]
            found = self._compare(folder, {name: hashing.SHA256 + name for name in names})
            return version, {n: fault for n, fault in found.items() if fault != verify.MISSING}
        try:
            if (checksums := folders.recorded(folder)) is None:
                folders.inspect_unrecorded(folder, reread=True)
        except folders.DamagedError as error:
            return version, error.faults
        return version, self._compare(folder, checksums or {})

    def _sandbox(self, directory: Path) -> Faults:
        try:
            record = Record.read(directory)
        except (ValidationError, OSError):
            record = None
        if record is None:  # Listed among what no server can use.
            return {}
        found = self._links(directory, record, with_shared=record.state == "live")
        if not (directory / DISK).exists():
            found[DISK] = verify.MISSING
        if record.state == "suspended":
            saved = self._saved(directory / SUSPENDED, with_links=False)
            found |= {f"{SUSPENDED}/{name}": fault for name, fault in saved.items()}
        return found

    def _saved(self, folder: Path, *, with_links: bool) -> Faults:
        try:
            manifest = Manifest.read(folder)
        except OSError as error:
            return {MANIFEST: verify.as_fault(error)}
        except FailedPreconditionError as error:
            if error.details["reason"] != links.SNAPSHOT_DAMAGED:  # A newer spacebox wrote it.
                return {}
            return {MANIFEST: verify.MISMATCH if (folder / MANIFEST).exists() else verify.MISSING}
        found = self._compare(folder, manifest.checksums)
        return found | self._links(folder, manifest.record) if with_links else found

    def _links(self, directory: Path, record: Record, *, with_shared: bool = False) -> Faults:
        if record.boot.runtime not in drivers.DRIVERS:  # A newer spacebox wrote it.
            return {}
        caches = [directory.parent.parent / name for name in ("templates", "images")]
        checksums = record.checksums or unrecorded.of_links(caches, directory, record)
        names = (*record.image_files, *(record.layout.shared if with_shared else ()))
        return self._compare(directory, links.only(checksums, names))

    def _compare(self, folder: Path, expected: Checksums) -> Faults:
        readings = {name: self._read(folder / name, expected[name]) for name in expected}
        return verify.compare(readings, expected)

    def _read(self, path: Path, expected: str) -> Future[str]:
        sparse = hashing.is_sparse(expected)
        with suppress(OSError):
            status = path.stat()
            key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, sparse)
            if key not in self._readings:
                self._readings[key] = hashing.start(path, sparse=sparse, reread=True)
            return self._readings[key]
        return hashing.start(path, sparse=sparse, reread=True)


def _version(folder: Path) -> tuple[int, ...] | None:
    """Return a value that changes when a file in the folder is added, removed or replaced."""
    with suppress(FileNotFoundError):
        status = os.stat(folder)
        return status.st_ino, status.st_mtime_ns
    return None


def _inside(*directories: Path) -> list[Path]:
    def folders_of(directory: Path) -> Iterator[Path]:
        return filter(Path.is_dir, sorted(directory.glob("[!.]*")))

    return [folder for directory in directories for folder in folders_of(directory)]
