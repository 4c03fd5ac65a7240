"""The folder that holds all of a run, and the end of whatever was started from it."""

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
# Made once its folder is locked. A folder without one is not ours to remove.
_MARK = ".scratch"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """It is locked while its run lives, so the next run can clear away one that was killed."""
    for mark in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError), ExitStack() as stack:
            # What it records is killed, so it must be ours, in a folder that others can't write.
            if mark.parent.lstat().st_uid == os.geteuid() and not mark.parent.is_symlink():
                _lock(mark.parent, stack)
                _clear_away(mark.parent)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        _lock(folder, stack)
        stack.callback(_clear_away, folder)
        (folder / _MARK).touch()
        yield folder


def borrow_images(installation: Paths, cache: Path) -> None:
    """Link what set-up has built into a cache of the run's own, so that no real one changes."""
    # A home may be all that still has its images and its VMM, since a cache can be deleted.
    sources = [installation.cache / name for name in ("images", "programs", "trials", "bases")]
    sources += [installation.home / name for name in ("images", "programs")]
    for source in sources:
        shelf = ArtifactCache(cache / source.name)
        for folder in source.glob("[!.]*"):
            if folder.is_dir() and not folder.name.startswith(tuple(built_in.ON_DEMAND)):
                _borrow(folder, shelf)


def _borrow(folder: Path, shelf: ArtifactCache) -> None:
    if shelf.contains(folder.name):
        return
    (copy := shelf.directory / folder.name).mkdir(parents=True)
    try:
        for file in folder.iterdir():
            files.link_or_copy(file, copy / file.name)
    except FileNotFoundError:  # A server has just evicted it.
        files.remove_tree(copy)


def _lock(folder: Path, stack: ExitStack) -> None:
    fd = os.open(folder, os.O_DIRECTORY)
    stack.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _clear_away(folder: Path) -> None:
    """Its server has ended. Each jail was recorded before it started, so none is missed."""
    for directory, _, _ in os.walk(folder):
        if jail := Jail.find(Path(directory)):
            asyncio.run(jail.destroy())
    files.remove_tree(folder)
