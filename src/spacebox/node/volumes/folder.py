"""One volume's folder: its filesystem, and a record of what that holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from spacebox.host import files
from spacebox.node.integrity import links
from spacebox.node.sandbox.state_file import Record

DATA, RECORD = "data", "volume.json"


class VolumeRecord(BaseModel, frozen=True):
    format: Literal[1] = 1
    # None from when a writer takes it until it is released.
    version: int | None
    # That of its filesystem. The volume may have been resized since.
    size_mib: int
    # False if its journal may need replaying, which a read-only mount can't do.
    clean: bool
    # The last sandbox that took it to write, and the version that it took.
    taken_by: tuple[str, int | None] | None = None


@dataclass(frozen=True)
class VolumeFolder:
    path: Path

    @property
    def data(self) -> Path:
        return self.path / DATA

    def read(self) -> VolumeRecord | None:
        """Return None if it has no data. Data whose record is lost is assumed to need recovery."""
        if not self.data.exists():
            return None
        try:
            return VolumeRecord.model_validate_json((self.path / RECORD).read_bytes())
        except (FileNotFoundError, ValidationError):
            return VolumeRecord(version=None, size_mib=0, clean=False)

    def write(self, record: VolumeRecord, **changes: Any) -> VolumeRecord:
        record = record.model_copy(update=changes)
        files.write_atomic(self.path / RECORD, record.model_dump_json().encode())
        return record

    def writers_file(self, sandboxes: Path) -> Path | None:
        """Return the file that a sandbox has in place of the data, if one has not released it."""
        if (record := self.read()) is None or record.version is not None or not record.taken_by:
            return None
        directory = sandboxes / record.taken_by[0]
        if Record.is_readable(directory) and (writer := Record.read(directory)):
            for drive, mount in writer.mounts.volume_drives.items():
                if mount.volume_id == self.path.name and mount.version is not None:
                    return directory / drive
        return None

    def incoming(self) -> Path:
        """Return the path at which to make new data, for `commit`."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.unlink(path := self.path / f"{DATA}.incoming")
        return path

    def commit(self, incoming: Path) -> None:
        incoming.chmod(0o644)  # A reader's jail has a uid of its own. The folder is private.
        files.sync(incoming)
        files.rename(incoming, self.data)
        for directory in (self.path, self.path.parent):
            files.sync(directory)

    def keep(self, file: Path) -> None:
        """Make a sandbox's file the volume's data, as it already is unless it was rolled back."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        links.replace(file, self.data)

    def unshare(self) -> None:
        """Copy the data if snapshots or forks link to it, so that a write can't change theirs."""
        if self.data.stat().st_nlink > 1:
            files.copy_sparse(self.data, incoming := self.incoming())
            self.commit(incoming)
