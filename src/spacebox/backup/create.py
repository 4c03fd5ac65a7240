"""Takes a backup of a home, whether or not its server runs.

Files come first, since they take long, and the database last, so that it has the newest keys and
policies. It decides what is in the backup, and a second, short pass fetches what it has gained.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from spacebox.backup import keys, scope
from spacebox.backup.archive import MAGIC, Writer
from spacebox.backup.collect import Gathering
from spacebox.backup.folders import GoneError
from spacebox.backup.index import (
    DATABASE,
    LOOSE_FILES,
    SANDBOXES,
    SNAPSHOTS,
    TEMPLATES,
    VOLUMES,
    Fate,
    Index,
)
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.model.errors import HostError
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import MIB
from spacebox.store import inspection
from spacebox.store.inspection import DatabaseContents


@dataclass(frozen=True)
class Taken:
    index: Index
    warnings: list[str]


def take(
    paths: Paths, settings: Settings, target: Path, *, allow_incomplete: bool = False
) -> Taken:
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
            index = _write(Writer(file, keep_free), paths, settings, Path(scratch, DATABASE))
        if index.shortfalls and not allow_incomplete:
            raise HostError(
                f"the backup would be incomplete, so {target} was not written:\n"
                + "".join(f"  {each}\n" for each in index.shortfalls)
                + "Repair or delete these, or pass --allow-incomplete to back up the rest"
            )
        partial.replace(target)
    files.sync(target.parent)
    return Taken(index, list(filter(None, [keys.kept_apart(paths, settings)])))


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


def _write(writer: Writer, paths: Paths, settings: Settings, database: Path) -> Index:
    gathering = Gathering(writer, paths, settings)
    gathering.add_what_is_new(inspection.read(paths.database))
    early = gathering.ids(SNAPSHOTS)
    created_at = time.time()
    inspection.copy(paths.database, database)
    gathering.add_what_is_new(copied := inspection.read(database, in_use=False))
    now = inspection.read(paths.database)
    # A snapshot's files go one by one, after its row says so. It is whole if it was ready later.
    gathering.keep_only(SNAPSHOTS, copied.snapshots.keys() & (early | now.snapshots.keys()))
    gathering.keep_only(SANDBOXES, set(copied.sandboxes))
    gathering.keep_only(VOLUMES, set(copied.volumes))
    damaged = {name for (_, name), copy in gathering.held.items() if copy.damage}
    # One that was being deleted as it was copied only looks damaged.
    gathering.keep_only(SNAPSHOTS, gathering.ids(SNAPSHOTS) - (damaged - now.snapshots.keys()))
    problems = gathering.add_orphans()

    loose = {name: path for name in LOOSE_FILES if (path := paths.home / name).exists()}
    contents = {name: writer.store(path) for name, path in (loose | {DATABASE: database}).items()}
    copies = gathering.held.values()
    problems += _problems(gathering, copied, now)
    index = Index(
        created_at=created_at,
        schema_revision=copied.revision,
        directories={name: mode for each in copies for name, mode in each.directories.items()},
        files=contents | {name: file for each in copies for name, file in each.files.items()},
        sandboxes=list(_fates(gathering, paths, copied, now)),
        problems=list(filter(None, [*problems, keys.missing(paths, settings, copied)])),
    )
    writer.finish(index)
    return index


def _problems(
    gathering: Gathering, copied: DatabaseContents, now: DatabaseContents
) -> Iterator[str]:
    """List what the backup lacks, apart from what was deleted after the database's copy."""
    for each in sorted(copied.snapshots.keys() & now.snapshots.keys() - gathering.ids(SNAPSHOTS)):
        yield f"{each} {gathering.missed[each]}, and is left out"
    for each in sorted(copied.images.keys() & now.images.keys() - gathering.ids(TEMPLATES)):
        yield f"{copied.images[each]} ({TEMPLATES}/{each}) had no files, and is left out"
    for each in sorted(copied.volumes.keys() & now.volumes.keys() - gathering.ids(VOLUMES)):
        # One that was never mounted has no files.
        if each in copied.written_volumes or gathering.missed[each] != str(GoneError()):
            yield f"volume {copied.volumes[each]} {gathering.missed[each]}, and is left out"
    for (tree, name), copy in gathering.held.items():
        whose = f" ({copied.images[name]})" if name in copied.images else ""
        for damage in copy.damage:
            fix = "" if name in gathering.checkpoints else f". To repair it: {damage.fix}"
            yield f"{tree}/{name}{whose}: its file `{damage.name}` {damage.problem}{fix}"


def _fates(
    gathering: Gathering, paths: Paths, copied: DatabaseContents, now: DatabaseContents
) -> Iterator[Fate]:
    held = gathering.ids(SANDBOXES)
    sound = {name for (_, name), copy in gathering.held.items() if not copy.damage}
    last = {row.sandbox_id: each for each, row in copied.snapshots.items() if each in sound}
    for each, (name, state, has_booted) in sorted(copied.sandboxes.items()):
        if checkpoint := gathering.checkpoints.get(each):
            yield Fate(id=each, name=name, source="checkpoint", snapshot_id=checkpoint)
        elif each in held:
            yield Fate(id=each, name=name, source="itself")
        elif each in now.sandboxes:  # Or it has been deleted since.
            creating, snapshot_id = state is State.CREATING, last.get(each)
            diskless = not has_booted and not (paths.sandboxes / each).exists()
            yield Fate(
                id=each,
                name=name,
                source="snapshot" if snapshot_id else "nothing",
                why="was being created" if creating else gathering.missed[each],
                snapshot_id=snapshot_id,
                snapshot_time=copied.snapshots[snapshot_id].created_at if snapshot_id else None,
                had_disk=not (creating or diskless),
            )
