"""What a build does in a guest. The names and values of all fields are part of the cache's keys."""

from dataclasses import dataclass

from spacebox.model.sandbox.commands import Command


@dataclass(frozen=True)
class Gather:
    """Paths of an earlier stage."""

    stage: int
    sources: tuple[str, ...]
    parents: bool = False
    # Regular expressions, each with whether it is an exception.
    exclude: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True)
class Place:
    """Puts files at `dest`, or with no content makes that directory."""

    dest: str
    owner: str | None = None
    chmod: str | None = None
    single_file: bool = False
    inline_base64: str | None = None
    blob: str | None = None
    archive: str | None = None
    gather: Gather | None = None
    below: str | None = None


@dataclass(frozen=True, kw_only=True)
class Mount:
    """A recipe's mount, with its target made absolute."""

    type: str
    target: str | None
    read_only: bool
    id: str | None
    # A bind's files, or those that a cache starts with. Its `dest` is not used.
    content: Place | None
    mode: int | None
    uid: int
    gid: int
    size_bytes: int | None
    env: str | None
    required: bool


@dataclass(frozen=True)
class Run:
    command: Command
    mounts: tuple[Mount, ...] = ()
    offline: bool = False
    cacheable: bool = True


Action = Run | Place


def places_in(action: Action) -> list[Place]:
    if isinstance(action, Place):
        return [action]
    return [mount.content for mount in action.mounts if mount.content]
