"""Finds checksums for the sandboxes and snapshots of the first release, whose records have none."""

from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.host.checksums import first_release, folders, hashing
from spacebox.host.checksums.verify import Checksums
from spacebox.images.templates import IMAGE
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import READ_ONLY_DRIVES
from spacebox.node.storage.snapshot_format import SUSPENDED, Manifest
from spacebox.runtime.base import Layout

log = structlog.get_logger()

# For a file that was damaged before its checksum could be taken. Nothing matches it.
_LOST = f"{hashing.SHA256}unknown"


def record_home(paths: Paths) -> None:
    """Blocks, before any sandbox is adopted. What is damaged is reported by whoever uses it."""
    for folder in (*paths.templates.glob("[!.]*"), *paths.home.glob("images/[!.]*")):
        with suppress(folders.DamagedError, OSError):
            folders.expected(folder)
    for directory in paths.sandboxes.glob("sbx_*"):
        try:
            if (record := Record.read(directory)) and not record.checksums:
                _with_checksums(paths, directory, record).write(directory)
        except (ValidationError, OSError) as error:
            log.warning("could not record checksums", path=str(directory), why=type(error).__name__)
    for folder in paths.snapshots.glob("snap_*"):
        record_snapshot(paths, folder)


def record_snapshot(paths: Paths, folder: Path) -> None:
    try:
        with suppress(FailedPreconditionError):
            if not (manifest := Manifest.read(folder)).record.checksums:
                record = _with_checksums(paths, folder, manifest.record)
                manifest.model_copy(update={"record": record}).write(folder)
    except OSError as error:
        log.warning("could not record checksums", path=str(folder), why=error.strerror)


def of_links(caches: list[Path], directory: Path, record: Record) -> Checksums:
    """Blocks. From what the first release did record, or else from the files as they are now."""
    return _of_all_links(caches, directory, record) | _of_built_in_template(record)


def as_found(paths: Paths, directory: Path, record: Record) -> Checksums:
    """Blocks. For a record whose digest can't be relied on, since it has been made anew."""
    caches = [paths.templates, paths.home / "images", paths.cache / "images"]
    checksums = _of_all_links(caches, directory, record)
    for name in record.layout.shared:
        if (directory / name).exists():
            checksums[name] = _of_shared_file(directory, name)
    return checksums


def _with_checksums(paths: Paths, directory: Path, record: Record) -> Record:
    checksums = as_found(paths, directory, record) | _of_built_in_template(record)
    return record.model_copy(update={"checksums": checksums})


def _of_all_links(caches: list[Path], directory: Path, record: Record) -> Checksums:
    names = (*record.layout.system, IMAGE, *READ_ONLY_DRIVES[: len(record.boot.datasets)])
    return {name: _of_link(caches, directory / name, record.layout) for name in names}


def _of_built_in_template(record: Record) -> Checksums:
    """Return a built-in template's checksum. Only those lack `workdir`; their digest is it."""
    return {IMAGE: record.boot.template_digest} if record.workdir is None else {}


def _of_shared_file(directory: Path, name: str) -> str:
    for folder in (directory, directory / SUSPENDED):
        with suppress(FailedPreconditionError, KeyError):
            return Manifest.read(folder).checksums[name]
    return hashing.checksum(directory / name, sparse=True)


def _of_link(caches: list[Path], link: Path, layout: Layout) -> str:
    name = link.name if link.name in layout.system else IMAGE
    try:
        for original in (path for cache in caches for path in cache.glob(f"[!.]*/{name}")):
            if original.samefile(link):
                folder = original.parent
                return (folders.recorded(folder) or folders.inspect_unrecorded(folder))[name]
        if name in (*layout.mounted, IMAGE) and first_release.squashfs_fault(link):
            return _LOST
        return hashing.checksum(link)
    except folders.DamagedError:
        return _LOST
    except FileNotFoundError:
        if link.exists():  # Something else has left its cache meanwhile.
            return _of_link(caches, link, layout)
        return _LOST
