"""Finds orphans. It changes nothing, and a server may be running."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog

from spacebox.config.paths import Paths
from spacebox.model.ids import is_id, is_uuid
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.templates.builds import DATASET, is_stored
from spacebox.node.sandbox import recovery
from spacebox.store import inventory
from spacebox.store.database import Database
from spacebox.store.queries import sandboxes

log = structlog.get_logger()

Kind = Literal["sandbox", "snapshot", "template", "dataset", "volume"]

UNKNOWN = "the database does not know it"
_NO_RECORD = "its sandbox.json is missing or damaged"
_SET_ASIDE = "the database does not account for this copy"


@dataclass(frozen=True)
class Orphan:
    # A sandbox's, snapshot's or volume's id, a release's digest or a dataset's key.
    id: str
    why: str
    size_bytes: int
    modified_at: float
    # None for a bundle in a cluster's storage.
    path: Path | None
    # Whether it is a sandbox that the API shows, as failed.
    listed: bool = False
    # Its name in a cluster's storage.
    bundle: str = ""

    @property
    def kind(self) -> Kind:
        if is_stored(self.id):
            return "dataset" if self.id.startswith(DATASET) else "template"
        if is_uuid(self.id):
            return "volume"
        return "sandbox" if is_id("sbx", self.id) else "snapshot"

    @property
    def remove_command(self) -> str:
        return f"spacebox {'rm' if self.listed else 'orphans rm'} {self.id}"


async def in_home(paths: Paths, database: Database | None) -> list[Orphan]:
    """A node's home has no database. Its snapshots, releases and volumes are only a cache."""
    is_node = paths.node_id.exists()
    boxes = [paths.sandboxes / each for each in recovery.ids_in(paths.sandboxes)]
    others = [path for path in paths.snapshots.glob("*") if is_id("snap", path.name)]
    others += [path for path in paths.templates.glob("*") if is_stored(path.name)]
    others += [path for path in paths.volumes.glob("*") if is_uuid(path.name)]
    # Read after the files were listed, since a row comes before its files and goes after them.
    states = await database.read(sandboxes.states) if database else {}
    known = await database.read(inventory.known) if database else set()
    found = {paths.orphans / each: _SET_ASIDE for each in recovery.ids_in(paths.orphans)}
    found |= {} if is_node else {path: UNKNOWN for path in others if path.name not in known}
    listed = set()
    for place in boxes:
        if not is_node and place.name not in states:
            found[place] = UNKNOWN
        elif recovery.must_keep(place) and states.get(place.name) is not State.CREATING:
            found[place] = _NO_RECORD
            listed.add(place)
    orphans = []
    for path in sorted(found):
        with suppress(FileNotFoundError):  # It was being deleted.
            size = sum(each.lstat().st_blocks * 512 for each in _own_files(path))
            when = path.stat().st_mtime
            orphans.append(
                Orphan(
                    id=path.name,
                    why=found[path],
                    size_bytes=size,
                    modified_at=when,
                    path=path,
                    listed=path in listed,
                )
            )
    return orphans


async def log_all(paths: Paths, database: Database) -> None:
    for each in await in_home(paths, database):
        log.warning("kept an orphan; see `spacebox doctor`", path=str(each.path), why=each.why)


def _own_files(folder: Path) -> list[Path]:
    """List the files of a sandbox or a snapshot, without the images that it shares."""
    if is_stored(folder.name) or is_uuid(folder.name):
        return list(folder.iterdir())
    return [*folder.glob("disk"), *folder.glob("volume?"), *folder.rglob("pages")]
