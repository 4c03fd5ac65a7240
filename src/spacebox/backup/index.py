"""What a backup says that it holds. A restore acts on it, so none of it may lead out of a home."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from spacebox.host.jail import JAIL_RECORD
from spacebox.model.ids import is_id
from spacebox.model.paths import Paths

_HOME = Paths(Path(), Path())

DATABASE = _HOME.database.name
LOOSE_FILES = (_HOME.settings.name, _HOME.api_key.name, _HOME.secret_key.name)
SANDBOXES, SNAPSHOTS, TEMPLATES = _HOME.sandboxes.name, _HOME.snapshots.name, _HOME.templates.name
# What `spacebox setup` also makes. With these, a restored server needs no cache and no download.
EQUIPMENT = ("images", "programs")
# It names processes and cgroups. A server that found it would take over the original's VM.


_TREES = (SANDBOXES, SNAPSHOTS, TEMPLATES, *EQUIPMENT)


def _in_a_home(name: str) -> str:
    top, *rest = parts = name.split("/")
    plain = "\0" not in name and not {"", ".", "..", JAIL_RECORD} & set(parts)
    if not plain or top not in (_TREES if rest else (DATABASE, *LOOSE_FILES)):
        raise ValueError(f"{name!r} has no place in a home")
    return name


def _id(prefix: str, text: str) -> str:
    if not is_id(prefix, text):
        raise ValueError(f"{text!r} is not an id")
    return text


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
    source: Literal["itself", "snapshot", "nothing"]
    # Why it was not copied itself, to follow its name: "was running".
    why: str = ""
    snapshot_id: Annotated[str, AfterValidator(partial(_id, "snap"))] | None = None
    snapshot_time: float | None = None


class Index(BaseModel, frozen=True):
    created_at: float
    schema_revision: str
    directories: dict[_Name, _Mode]
    files: dict[_Name, Content]
    # The database's other sandboxes were on their way out.
    sandboxes: list[Fate]

    def folders_in(self, tree: str) -> set[str]:
        paths = (name.split("/") for name in (*self.directories, *self.files))
        return {parts[1] for parts in paths if parts[0] == tree}

    @property
    def stored_bytes(self) -> int:
        return sum(content.length for content in set(self.files.values()))
