"""The rules for where, and how many, datasets and volumes a sandbox may mount."""

import posixpath
import re
from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Annotated

from pydantic import AfterValidator

from spacebox.api.common.fields import GuestPath
from spacebox.model.errors import InvalidRequestError
from spacebox.model.ids import is_uuid
from spacebox.model.sandbox.spec import MAX_MOUNTS
from spacebox.model.volumes import MountRequest

# The guest's own, or the agent writes there.
_RESERVED_ROOTS = ("", "dev", "etc", "proc", "sys")
_PROGRAM_DIRECTORIES = ("/bin", "/lib", "/sbin", "/usr", "/usr/bin", "/usr/lib")
_VOLUME_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,254}")


def mount_point(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("a mount point must be an absolute path")
    if (path := posixpath.normpath(path)).split("/")[1] in _RESERVED_ROOTS:
        raise ValueError("nothing can be mounted at /, or in /dev, /etc, /proc or /sys")
    if path in _PROGRAM_DIRECTORIES:
        raise ValueError(f"a mount at {path} would hide the guest's programs")
    return path


def check_apart(paths: Collection[str]) -> None:
    if any(f"{inner}/".startswith(f"{outer}/") for outer, inner in permutations(paths, 2)):
        raise ValueError("one mount can't be at or inside another")


def check_together(
    dataset_paths: Collection[str], volumes: Sequence[MountRequest], field: str
) -> None:
    writable = sum(each.mode == "rw" for each in volumes)
    try:
        if max(writable, len(dataset_paths) + len(volumes) - writable) > MAX_MOUNTS:
            raise ValueError(
                f"a sandbox may have {MAX_MOUNTS} rw volumes, and {MAX_MOUNTS} datasets and ro or "
                "cow volumes in all"
            )
        check_apart([*dataset_paths, *(each.path for each in volumes)])
    except ValueError as error:
        raise InvalidRequestError(str(error), field=field) from None


def _volume_reference(text: str) -> str:
    if not _VOLUME_NAME.fullmatch(text):
        raise ValueError(
            "it must be 1 to 255 letters, digits, dots, dashes or underscores, with no dot first"
        )
    return text


def _not_an_id(text: str) -> str:
    if is_uuid(text):
        raise ValueError("a name must not be a UUID, which would be taken for an id")
    return text


MountPoint = Annotated[GuestPath, AfterValidator(mount_point)]
# A volume's name or id.
VolumeReference = Annotated[str, AfterValidator(_volume_reference)]
VolumeName = Annotated[VolumeReference, AfterValidator(_not_an_id)]
