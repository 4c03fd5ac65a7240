"""Local directories to and from tar. What comes out of a guest never writes outside its target."""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from spacebox.model.errors import ForbiddenError, SpaceboxError


def pack(directory: Path, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for child in sorted(directory.iterdir()):
            tar.add(child, child.name)


def unpack(archive: IO[bytes], directory: Path) -> None:
    """Keeps links, times and permissions; drops owners, setuid bits and devices.

    tarfile's own filters are missing from some of the Pythons that we support.
    """
    directory.mkdir(parents=True, exist_ok=True)
    root = directory.resolve()
    made = []
    try:
        with tarfile.open(fileobj=archive, mode="r|") as tar:
            for member in tar:
                target = _inside(root, member.name)
                _extract(tar, member, root, target)
                if member.isdir():
                    made.append((target, member.mode))
    except (tarfile.TarError, OverflowError, ValueError) as error:
        raise SpaceboxError(f"the sandbox sent a broken archive: {error}") from error
    for target, mode in reversed(made):  # Last, since a mode may forbid writing into it.
        target.chmod(mode & 0o777)


def _inside(root: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    target = root.joinpath(*parts)
    # No link on the way may be followed, whether the archive brought it or it was there before.
    if ".." in parts or root not in target.parents or target.parent.resolve() != target.parent:
        raise ForbiddenError(f"the archive's {name!r} leads outside {root}")
    return target


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_symlink() or target.is_file():
        target.unlink()
    if member.isdir():
        target.mkdir(exist_ok=True)
    elif member.issym():
        target.symlink_to(member.linkname)
    elif member.islnk():
        source = _inside(root, member.linkname)
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            os.link(source, target)
    elif member.isreg() and (content := tar.extractfile(member)):
        with target.open("xb") as file:
            shutil.copyfileobj(content, file)
        target.chmod(member.mode & 0o777)
        os.utime(target, (member.mtime, member.mtime))
