"""Copies a home's folders into a backup, and notes those that it could not."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from spacebox.backup import checkpoint_client, folders
from spacebox.backup.archive import Writer
from spacebox.backup.folders import Copy, GoneError, Listing, NotAtRestError, NotCopiedError
from spacebox.backup.index import ASSET_FOLDERS, SANDBOXES, SNAPSHOTS, TEMPLATES, VOLUMES
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError
from spacebox.model.ids import is_id, is_uuid, new_id
from spacebox.node.integrity.scan import Damage, Scanner
from spacebox.node.volumes.folder import DATA, VolumeFolder
from spacebox.store import inspection
from spacebox.store.inspection import DatabaseContents

_CACHE_FOLDERS = (TEMPLATES, *ASSET_FOLDERS)
_CHECKPOINT_ATTEMPTS = 2
# Short jobs may take and release a volume many times while we try.
_VOLUME_ATTEMPTS = 10


class Gathering:
    """Folders are known by their directory in the home and their name."""

    def __init__(self, writer: Writer, paths: Paths, settings: Settings) -> None:
        self._writer = writer
        self._paths = paths
        self._settings = settings
        self._scanner = Scanner()
        self.held: dict[tuple[str, str], Copy] = {}
        # Why each sandbox, snapshot or volume was not copied.
        self.missed: dict[str, str] = {}
        # For each sandbox that is held as a checkpoint, the snapshot id that it is stored under.
        self.checkpoints: dict[str, str] = {}

    def add_what_is_new(self, wanted: DatabaseContents) -> None:
        for parent in _CACHE_FOLDERS:
            for path in sorted((self._paths.home / parent).glob("[!.]*")):
                try:
                    with suppress(GoneError):
                        self._add(parent, path.name, folders.everything)
                except NotCopiedError as error:
                    raise HostError(f"{path} {error}, so it could not be copied") from None
        for ids, add in (
            (wanted.snapshots, self._add_snapshot),
            (wanted.sandboxes, self._add_sandbox),
            (wanted.volumes, self._add_volume),
        ):
            for each in ids:
                try:
                    add(each)
                except NotCopiedError as error:
                    self.missed[each] = str(error)

    def add_orphans(self) -> list[str]:
        """Add what has files and no row. Returns why any is left out."""
        kinds = (SANDBOXES, "sbx", folders.sandbox_at_rest), (SNAPSHOTS, "snap", folders.everything)
        found = [
            (tree, path.name, look)
            for tree, prefix, look in kinds
            for path in sorted((self._paths.home / tree).glob("*"))
            if is_id(prefix, path.name)
        ]
        found += [
            (VOLUMES, path.name, folders.everything)
            for path in sorted(self._paths.volumes.glob("*"))
            if is_uuid(path.name)
        ]
        # Read after the listing, since a row comes before its files and goes after them.
        known, problems = inspection.read(self._paths.database).known, []
        for tree, name, look in found:
            try:
                if name not in known:
                    self._add(tree, name, look)
            except NotCopiedError as error:
                if (self._paths.home / tree / name).exists():
                    problems.append(f"the orphan {name} {error}, and is left out; see `doctor`")
        return problems

    def ids(self, tree: str) -> set[str]:
        return {name for where, name in self.held if where == tree}

    def keep_only(self, tree: str, ids: set[str]) -> None:
        for each in self.ids(tree) - ids:
            del self.held[tree, each]

    def _add_snapshot(self, snapshot_id: str) -> None:
        self._add(SNAPSHOTS, snapshot_id, folders.everything)

    def _add_sandbox(self, sandbox_id: str) -> None:
        if (SANDBOXES, sandbox_id) not in self.held:
            self.checkpoints.pop(sandbox_id, None)
        for attempts_left in reversed(range(_CHECKPOINT_ATTEMPTS)):
            with suppress(NotAtRestError):
                self._add(SANDBOXES, sandbox_id, folders.sandbox_at_rest)
                return
            try:
                self._add_checkpoint(sandbox_id)
                return
            except NotCopiedError:  # The server may have been restarting.
                if not attempts_left:
                    raise

    def _add_volume(self, volume_id: str) -> None:
        """One that is being written is taken from the copy of its writer, even an ephemeral one."""
        for _ in range(_VOLUME_ATTEMPTS):
            with suppress(NotAtRestError):
                self._add(VOLUMES, volume_id, folders.volume_at_rest)
                return
            folder = VolumeFolder(self._paths.volumes / volume_id)
            if (file := folder.writers_file(self._paths.sandboxes)) is None:
                continue
            with suppress(NotCopiedError):
                self._add_sandbox(writer := file.parent.name)
                copied = self.held[SANDBOXES, writer].files
                if found := [
                    each for name, each in copied.items() if Path(name).parts[2:] == (file.name,)
                ]:
                    top = f"{VOLUMES}/{volume_id}"
                    self.held[VOLUMES, volume_id] = Copy(
                        {top: 0o700}, {f"{top}/{DATA}": found[0]}, []
                    )
                    return
                del self.held[SANDBOXES, writer]  # It was copied before it took the volume.
        raise NotAtRestError("kept changing")

    def _add_checkpoint(self, sandbox_id: str) -> None:
        snapshot_id = new_id("snap")
        name = f"{SNAPSHOTS}/{snapshot_id}"
        with checkpoint_client.taken(self._paths, self._settings, sandbox_id) as folder:
            copy = folders.copy(self._writer, folder, name, folders.everything, self._check)
        self.held[SANDBOXES, sandbox_id] = copy
        self.checkpoints[sandbox_id] = snapshot_id

    def _add(self, tree: str, name: str, look: Callable[[Path], Listing]) -> None:
        if (tree, name) not in self.held:
            folder, stored_as = self._paths.home / tree / name, f"{tree}/{name}"
            self.held[tree, name] = folders.copy(self._writer, folder, stored_as, look, self._check)

    def _check(self, folder: Path) -> list[Damage]:
        return self._scanner.scan([folder])
