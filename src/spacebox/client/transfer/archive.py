"""Local directories to and from tar. What comes out of a guest never writes outside its target."""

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

from spacebox.client.transfer import untar
from spacebox.client.transfer.download_limits import DownloadLimits
from spacebox.client.transfer.gitignore import Unignored
from spacebox.client.transfer.untar import is_real_directory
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
    """Keeps links, times and permissions; drops owners, setuid bits and devices.

    All is unpacked aside and then moved in, so an archive that is refused changes nothing.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    root = directory.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".spacebox-", dir=root) as aside:
            stage = Path(aside, "tree")  # One down, where the archive has no say in the mode.
            stage.mkdir()
            directories = untar.extract(archive, stage, limits or DownloadLimits())
            wanted = Unignored(stage, trusted=False) if gitignore else None
            names = list(walk(stage, wanted))
            _check_for_clashes(stage, root, names)
            _move_in(stage, root, names, directories)
    except BaseException:
        if is_new:
            with suppress(OSError):
                root.rmdir()
        raise


def walk(root: Path, wanted: Container[str] | None = None) -> Iterator[str]:
    """Relative paths, each directory before what it holds. No link is followed."""
    pending = sorted(os.listdir(root), reverse=True)
    while pending:
        name = pending.pop()
        if wanted is None or name in wanted:
            yield name
            if is_real_directory(root / name):
                pending += sorted((f"{name}/{x}" for x in os.listdir(root / name)), reverse=True)


def _check_for_clashes(stage: Path, root: Path, names: list[str]) -> None:
    """A directory is never given up for a file or a link: it may hold anything."""
    shared = {""}
    for name in names:
        if name.rpartition("/")[0] in shared and is_real_directory(root / name):
            if not is_real_directory(stage / name):
                raise ConflictError(f"{root / name} is a directory here, but not in the sandbox")
            shared.add(name)


def _move_in(stage: Path, root: Path, names: list[str], directories: untar.Directories) -> None:
    entered = []
    for name in names:
        source, target = stage / name, root / name
        if not is_real_directory(source):
            _replace(source, target)
            continue
        if not is_real_directory(target):
            target.unlink(missing_ok=True)  # A link that was here is replaced, not followed.
            target.mkdir()
        if source in directories:
            # As closed as it will end up, but to us: an earlier download may have locked us out.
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
        target.unlink(missing_ok=True)  # Below a mount point.
        shutil.copy2(source, target, follow_symlinks=False)
