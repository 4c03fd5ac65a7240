"""Packs and unpacks local directories. A guest's archive never writes outside its target."""

import errno
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from spacebox.client.files.transfer import untar
from spacebox.client.files.transfer.download_limits import DownloadLimits
from spacebox.client.files.transfer.gitignore import Unignored
from spacebox.client.files.transfer.untar import is_real_directory
from spacebox.model.errors import ConflictError


def pack(directory: Path, archive: IO[bytes], *, gitignore: bool = False) -> None:
    wanted = Unignored(directory, trusted=True) if gitignore else None
    with tarfile.open(fileobj=archive, mode="w", encoding="utf-8") as tar:
        for name in walk(directory, wanted):
            tar.add(directory / name, name, recursive=False)


def unpack(
    archive: IO[bytes],
    directory: Path,
    limits: DownloadLimits | None = None,
    *,
    gitignore: bool = False,
) -> None:
    """Unpack links, times and permissions, but not owners, setuid bits or devices.

    It unpacks into a staging directory first, so an archive that is rejected changes nothing.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    root = directory.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".spacebox-", dir=root) as temporary:
            # Use a subdirectory, since the archive can set the mode of its root.
            staging = Path(temporary, "tree")
            staging.mkdir()
            directories = untar.extract(archive, staging, limits or DownloadLimits())
            wanted = Unignored(staging, trusted=False) if gitignore else None
            names = list(walk(staging, wanted))
            _check_for_conflicts(staging, root, names)
            _move_in(staging, root, names, directories)
    except BaseException:
        if is_new:
            with suppress(OSError):
                root.rmdir()
        raise


def walk(root: Path, wanted: Container[str] | None = None) -> Iterator[str]:
    """Yield relative paths, each directory before its contents, without following symlinks."""
    pending = sorted(os.listdir(root), reverse=True)
    while pending:
        name = pending.pop()
        if wanted is None or name in wanted:
            yield name
            if is_real_directory(root / name):
                pending += sorted((f"{name}/{x}" for x in os.listdir(root / name)), reverse=True)


def _check_for_conflicts(staging: Path, root: Path, names: list[str]) -> None:
    """Refuse to replace a local directory, which may hold anything, by a file or a symlink."""
    shared = {""}
    for name in names:
        if name.rpartition("/")[0] in shared and is_real_directory(root / name):
            if not is_real_directory(staging / name):
                raise ConflictError(f"{root / name} is a directory here, but not in the sandbox")
            shared.add(name)


def _move_in(staging: Path, root: Path, names: list[str], directories: untar.Directories) -> None:
    entered = []
    for name in names:
        source, target = staging / name, root / name
        if not is_real_directory(source):
            _replace(source, target)
            continue
        if not is_real_directory(target):
            target.unlink(missing_ok=True)  # Replace an existing symlink rather than follow it.
            target.mkdir()
        if source in directories:
            # Apply its final mode now, but keep our own access, which an earlier download may have
            # removed.
            with suppress(PermissionError):
                target.chmod(directories[source][0] | stat.S_IRWXU)
                entered.append((target, *directories[source]))
    for target, mode, time in reversed(entered):
        os.utime(target, (time, time))
        target.chmod(mode)


def _replace(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise OSError(error.errno, error.strerror, str(target)) from None
        target.unlink(missing_ok=True)  # The target is on another filesystem.
        shutil.copy2(source, target, follow_symlinks=False)
