"""Takes a backup of a home, whether or not its server runs.

Files come first, since they take long, and the database last, so that it has the newest keys and
policies. It decides what is in the backup, and a second, short pass fetches what it has gained.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spacebox.backup import folders, keys, scope
from spacebox.backup.archive import MAGIC, Writer
from spacebox.backup.folders import Copy, GoneError, Listing, NotCopiedError
from spacebox.backup.index import (
    DATABASE,
    EQUIPMENT,
    LOOSE_FILES,
    SANDBOXES,
    SNAPSHOTS,
    TEMPLATES,
    Fate,
    Index,
)
from spacebox.host import files
from spacebox.model.errors import HostError
from spacebox.model.lifecycle import State
from spacebox.model.paths import Paths
from spacebox.model.settings import Settings
from spacebox.model.values import MIB
from spacebox.store import survey
from spacebox.store.survey import Survey

_SHELVES = (TEMPLATES, *EQUIPMENT)


@dataclass(frozen=True)
class Taken:
    index: Index
    warnings: list[str]


def take(paths: Paths, settings: Settings, target: Path) -> Taken:
    """`target` appears whole, or stays as it was."""
    scope.require_one_host(paths, settings)
    if not paths.database.exists():
        raise HostError(
            f"{paths.home} has no {DATABASE}, so there is nothing to back up. Check SPACEBOX_HOME; "
            "for a server on PostgreSQL, use pg_dump"
        )
    target = _checked(target, paths)
    beside_guests = target.parent.stat().st_dev == paths.home.stat().st_dev
    keep_free = settings.min_free_disk_mib * MIB if beside_guests else 0
    with tempfile.TemporaryDirectory(prefix=".spacebox-backup-", dir=target.parent) as scratch:
        (partial := Path(scratch, "partial")).touch(mode=0o600)
        with partial.open("wb") as file:
            taken = _write(Writer(file, keep_free), paths, settings, Path(scratch, DATABASE))
        partial.replace(target)
    files.sync(target.parent)
    return taken


def _checked(target: Path, paths: Paths) -> Path:
    real = Path(os.path.realpath(target))
    if real.is_dir():
        raise HostError(f"{target} is a directory; name a file in it")
    if not real.parent.is_dir():
        raise HostError(f"there is no directory {target.parent}")
    if not os.access(real.parent, os.W_OK):
        raise HostError(f"this user can't write in {real.parent}")
    if real.is_relative_to(paths.home.resolve()):
        raise HostError(f"{target} is in the home, and would be lost with it; write it elsewhere")
    if real.exists() and not _is_replaceable(real):
        raise HostError(f"{target} exists and is not a backup, so it will not be replaced")
    return real


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


class _Gathering:
    """Folders are known by their directory in the home and their name."""

    def __init__(self, writer: Writer, home: Path) -> None:
        self._writer = writer
        self._home = home
        self.held: dict[tuple[str, str], Copy] = {}
        self.missed: dict[str, str] = {}

    def add_what_is_new(self, wanted: Survey) -> None:
        for shelf in _SHELVES:
            for path in sorted((self._home / shelf).glob("[!.]*")):
                try:
                    with suppress(GoneError):
                        self._add(shelf, path.name, folders.everything)
                except NotCopiedError as error:
                    raise HostError(f"{path} {error}, so it could not be copied") from None
        for tree, ids, look in (
            (SNAPSHOTS, wanted.snapshots, folders.everything),
            (SANDBOXES, wanted.sandboxes, folders.sandbox_at_rest),
        ):
            for each in ids:
                try:
                    self._add(tree, each, look)
                except NotCopiedError as error:
                    self.missed[each] = str(error)

    def ids(self, tree: str) -> set[str]:
        return {name for where, name in self.held if where == tree}

    def keep_only(self, tree: str, ids: set[str]) -> None:
        for each in self.ids(tree) - ids:
            del self.held[tree, each]

    def _add(self, tree: str, name: str, look: Callable[[Path], Listing]) -> None:
        if (tree, name) not in self.held:
            folder = self._home / tree / name
            self.held[tree, name] = folders.copy(self._writer, self._home, folder, look)


def _write(writer: Writer, paths: Paths, settings: Settings, database: Path) -> Taken:
    gathering = _Gathering(writer, paths.home)
    gathering.add_what_is_new(survey.of(paths.database))
    early = gathering.ids(SNAPSHOTS)
    created_at = time.time()
    survey.copy(paths.database, database)
    gathering.add_what_is_new(copied := survey.of(database, in_use=False))
    now = survey.of(paths.database)
    # A snapshot's files go one by one, after its row says so. It is whole if it was ready later.
    gathering.keep_only(SNAPSHOTS, copied.snapshots.keys() & (early | now.snapshots.keys()))
    gathering.keep_only(SANDBOXES, set(copied.sandboxes))

    loose = {name: path for name in LOOSE_FILES if (path := paths.home / name).exists()}
    contents = {name: writer.store(path) for name, path in (loose | {DATABASE: database}).items()}
    copies = gathering.held.values()
    index = Index(
        created_at=created_at,
        schema_revision=copied.revision,
        directories={name: mode for each in copies for name, mode in each.directories.items()},
        files=contents | {name: file for each in copies for name, file in each.files.items()},
        sandboxes=list(_fates(gathering, copied, now)),
    )
    writer.finish(index)
    lost = (copied.snapshots.keys() & now.snapshots.keys()) - gathering.ids(SNAPSHOTS)
    warnings = [f"{each} {gathering.missed[each]}, and is left out" for each in sorted(lost)]
    return Taken(index, warnings + list(filter(None, [keys.left_out(paths, settings, copied)])))


def _fates(gathering: _Gathering, copied: Survey, now: Survey) -> Iterator[Fate]:
    held, snapshots = gathering.ids(SANDBOXES), gathering.ids(SNAPSHOTS)
    last = {row.sandbox_id: each for each, row in copied.snapshots.items() if each in snapshots}
    for each, (name, state) in sorted(copied.sandboxes.items()):
        if each in held:
            yield Fate(id=each, name=name, source="itself")
        elif each in now.sandboxes:  # Or it has been deleted since.
            why = "was being created" if state is State.CREATING else gathering.missed[each]
            snapshot_id = last.get(each)
            yield Fate(
                id=each,
                name=name,
                source="snapshot" if snapshot_id else "nothing",
                why=why,
                snapshot_id=snapshot_id,
                snapshot_time=copied.snapshots[snapshot_id].created_at if snapshot_id else None,
            )
