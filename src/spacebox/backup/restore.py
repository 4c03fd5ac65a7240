"""Makes a home from a backup. All is checked in a directory of its own, and then moved in."""

import asyncio
import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from spacebox.backup import reconcile, scope
from spacebox.backup.archive import Reader
from spacebox.backup.index import (
    ASSET_FOLDERS,
    DATABASE,
    LOOSE_FILES,
    SANDBOXES,
    SNAPSHOTS,
    TEMPLATES,
    VOLUMES,
)
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import MIB
from spacebox.store import schema

_STAGE = ".restoring"
# In the stage: the folders that are about to move in. Until the database has, they are undone.
_MOVING = "moving"
_STATE = (SANDBOXES, SNAPSHOTS, TEMPLATES, VOLUMES)


@contextmanager
def opened(file: Path) -> Iterator[Reader]:
    # Without waiting for a writer, should it be a pipe.
    with open(file, "rb", opener=lambda path, how: os.open(path, how | os.O_NONBLOCK)) as stream:
        reader = Reader(stream, file)
        schema.is_outdated(reader.index.schema_revision, str(file))  # It refuses a newer one.
        yield reader


def restore(reader: Reader, paths: Paths, settings: Settings) -> list[str]:
    """Returns warnings."""
    scope.require_one_host(paths, settings)
    home, stage = paths.home, paths.home / _STAGE
    paths.make_home()
    with ExitStack() as stack:
        try:
            stack.enter_context(files.locked(paths.server_lock, wait=False))
        except BlockingIOError:
            raise _in_use(home, "a server or another restore is using it") from None
        _clear_away(stage, home)  # What a restore that was killed has left.
        _require_unused(home)
        _require_room(home, reader.index.stored_bytes)
        stage.mkdir(mode=0o700)
        stack.callback(_clear_away, stage, home)
        reader.extract(stage)
        warnings = asyncio.run(reconcile.settle(replace(paths, home=stage), reader.index))
        for path in stage.rglob("*"):
            files.sync(path)
        return warnings + _move_in(stage, home)


def _require_unused(home: Path) -> None:
    """Refuse a home that holds more than settings, keys and what `spacebox setup` makes."""
    # SQLite would replay another database's log into ours.
    for name in (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-journal"):
        if os.path.lexists(home / name):
            raise _in_use(home, f"it has a {name}")
    for name in (*_STATE, *ASSET_FOLDERS):
        if (path := home / name).is_symlink() or path.is_mount():
            raise HostError(f"{path} is a link or a mount, and a restore writes only in the home")
        if name in _STATE and path.exists() and any(path.iterdir()):
            raise _in_use(home, f"its directory {name} is not empty")


def _require_room(home: Path, needed: int) -> None:
    if (free := shutil.disk_usage(home).free) < needed:
        raise HostError(f"the backup needs {needed // MIB} MiB, and {home} has {free // MIB} free")


def _move_in(stage: Path, home: Path) -> list[str]:
    warnings = []
    moving = [str(path.relative_to(stage)) for name in _STATE for path in (stage / name).glob("*")]
    files.write_atomic(stage / _MOVING, json.dumps(moving).encode())
    for name in _STATE:
        if (stage / name).exists():
            (stage / name).rename(home / name)
    for parent in filter(Path.exists, (stage / name for name in ASSET_FOLDERS)):
        (ours := home / parent.name).mkdir(mode=0o700, exist_ok=True)
        for folder in list(parent.iterdir()):
            if not os.path.lexists(ours / folder.name):
                folder.rename(ours / folder.name)
        files.sync(ours)
    for file in filter(Path.exists, (stage / name for name in LOOSE_FILES)):
        file.chmod(0o600)
        if not os.path.lexists(present := home / file.name):
            file.rename(present)
        elif not (present.exists() and filecmp.cmp(file, present, shallow=False)):
            aside = file.replace(home / f"{file.name}.restored")
            warnings.append(f"{present} was there already, and is kept; the backup's is {aside}")
    files.sync(home)
    (stage / DATABASE).rename(home / DATABASE)
    files.sync(home)
    return warnings


def _clear_away(stage: Path, home: Path) -> None:
    half_way = (stage / _MOVING).exists() and (stage / DATABASE).exists()
    if half_way and not (home / DATABASE).exists():
        for name in json.loads((stage / _MOVING).read_bytes()):
            if (home / name).is_dir():
                files.remove_tree(home / name)
            else:
                (home / name).unlink(missing_ok=True)
    files.remove_tree(stage)


def _in_use(home: Path, why: str) -> HostError:
    return HostError(
        f"{home} is in use: {why}. A restore replaces nothing; set SPACEBOX_HOME to a new directory"
    )
