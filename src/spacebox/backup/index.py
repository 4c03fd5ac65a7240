"""What a backup says that it holds. A restore acts on it, so none of it may lead out of a home."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from spacebox.config.paths import Paths
from spacebox.model.ids import is_id
from spacebox.runtime import drivers

_HOME = Paths(Path(), Path())

DATABASE = _HOME.database.name
LOOSE_FILES = (_HOME.settings.name, _HOME.api_key.name, _HOME.secret_key.name)
SANDBOXES, SNAPSHOTS, TEMPLATES = _HOME.sandboxes.name, _HOME.snapshots.name, _HOME.templates.name
VOLUMES = _HOME.volumes.name
# What `spacebox setup` also makes. With these, a restored server needs no cache and no download.
ASSET_FOLDERS = ("images", "programs")
_TREES = (SANDBOXES, SNAPSHOTS, TEMPLATES, VOLUMES, *ASSET_FOLDERS)


def _in_a_home(name: str) -> str:
    top, *rest = parts = name.split("/")
    # With a record of the original's processes, a server would take over the original's instance.
    refused = {"", ".", "..", *(layout.processes for layout in drivers.layouts())}
    plain = "\0" not in name and refused.isdisjoint(parts)
    if not plain or top not in (_TREES if rest else (DATABASE, *LOOSE_FILES)):
        raise ValueError(f"{name!r} has no place in a home")
    return name


def _id(prefix: str, text: str) -> str:
    if not is_id(prefix, text):
        raise ValueError(f"{text!r} is not an id")
    return text


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


_Name = Annotated[str, AfterValidator(_in_a_home)]
_Mode = Annotated[int, Field(ge=0, le=0o777)]
_Bytes = Annotated[int, Field(ge=0, lt=2**62)]


class Content(BaseModel, frozen=True):
    """Names with the same content are hard links to one file."""

    # Where it is in the backup.
    start: _Bytes
    length: _Bytes
    sha256: str
    size: _Bytes
    mode: _Mode


class Fate(BaseModel, frozen=True):
    """What a restore makes of one sandbox."""

    id: Annotated[str, AfterValidator(partial(_id, "sbx"))]
    name: str | None
    # A checkpoint is the backup's own, and is stored as a snapshot that the database does not list.
    source: Literal["itself", "checkpoint", "snapshot", "nothing"]
    # Why it was not copied itself, to follow its name: "was running".
    why: str = ""
    snapshot_id: Annotated[str, AfterValidator(partial(_id, "snap"))] | None = None
    snapshot_time: float | None = None
    # False if the home had none either, as when a create has failed or is under way.
    had_disk: bool = True

    @property
    def shortfall(self) -> str | None:
        """Describe what the backup lacks of this sandbox."""
        who = f"{self.id} ({self.name})" if self.name else self.id
        if not self.had_disk or self.source in ("itself", "checkpoint"):
            return None
        if self.snapshot_time is None:
            return f"{who} {self.why}. Its disk is NOT in the backup"
        when = local_time(self.snapshot_time)
        return f"{who} {self.why}. The backup has only its snapshot {self.snapshot_id} of {when}"


class Index(BaseModel, frozen=True):
    created_at: float
    schema_revision: str
    directories: dict[_Name, _Mode]
    files: dict[_Name, Content]
    # The database's other sandboxes were on their way out.
    sandboxes: list[Fate]
    # What else is missing or damaged.
    problems: list[str] = []

    @property
    def shortfalls(self) -> list[str]:
        return [*filter(None, (fate.shortfall for fate in self.sandboxes)), *self.problems]

    def folders_in(self, tree: str) -> set[str]:
        paths = (name.split("/") for name in (*self.directories, *self.files))
        return {parts[1] for parts in paths if parts[0] == tree}

    @property
    def stored_bytes(self) -> int:
        return sum(content.length for content in set(self.files.values()))
