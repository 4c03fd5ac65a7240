"""Manages a run's scratch folder, and destroys the jails that were started from it."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.isolation.jail import Jail
from spacebox.model.templates import built_in

_PREFIX = "spacebox-verify-"
# This file is created once the folder is locked. A folder without it is never removed.
_MARKER = ".scratch"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Create a folder, locked during the run. First remove the folders of killed runs."""
    for marker in parent.glob(f"{_PREFIX}*/{_MARKER}"):
        with suppress(OSError), ExitStack() as stack:
            # The processes that the folder records get killed, so only trust our own folders.
            if marker.parent.lstat().st_uid == os.geteuid() and not marker.parent.is_symlink():
                _lock(marker.parent, stack)
                _clean_up(marker.parent)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        _lock(folder, stack)
        stack.callback(_clean_up, folder)
        (folder / _MARKER).touch()
        yield folder


def link_images(installation: Paths, cache: Path) -> None:
    """Link the built images into the run's own cache, so that the real cache never changes."""
    # The cache may have been deleted, leaving the images and the VMM only in the home.
    sources = [installation.cache / name for name in ("images", "programs", "trials", "bases")]
    sources += [installation.home / name for name in ("images", "programs")]
    for source in sources:
        target = ArtifactCache(cache / source.name)
        for folder in source.glob("[!.]*"):
            if folder.is_dir() and not folder.name.startswith(tuple(built_in.ON_DEMAND)):
                _link_entry(folder, target)


def _link_entry(folder: Path, target: ArtifactCache) -> None:
    if target.contains(folder.name):
        return
    (copy := target.directory / folder.name).mkdir(parents=True)
    try:
        for file in folder.iterdir():
            files.link_or_copy(file, copy / file.name)
    except FileNotFoundError:  # A server has just evicted it.
        files.remove_tree(copy)


def _lock(folder: Path, stack: ExitStack) -> None:
    fd = os.open(folder, os.O_DIRECTORY)
    stack.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _clean_up(folder: Path) -> None:
    """Destroy the folder's jails and remove it. Its server must have exited.

    Each jail was recorded before it started, so none is missed.
    """
    for directory, _, _ in os.walk(folder):
        if jail := Jail.find(Path(directory)):
            asyncio.run(jail.destroy())
    files.remove_tree(folder)
