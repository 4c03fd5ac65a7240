"""Makes a directory for the guest's user in a place that is root's, such as /app."""

import io
import tarfile
import uuid
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from spacebox.model.errors import ConflictError, ForbiddenError, NotFoundError, SpaceboxError

if TYPE_CHECKING:
    from spacebox.client.files import AsyncFiles

_ROOT = "0"


async def make_directory(files: "AsyncFiles", path: str, user: str | None) -> None:
    try:
        await files.mkdir(path, user=user)
    except ForbiddenError:
        if (missing := await _first_missing(files, PurePosixPath(path), user)) is None:
            raise
        await _grant(files, missing, user)
        await files.mkdir(path, user=user)


async def _first_missing(
    files: "AsyncFiles", path: PurePosixPath, user: str | None
) -> PurePosixPath | None:
    """None unless root alone controls the way there. Else a planted link could steer root."""
    if not path.is_absolute() or ".." in path.parts:
        return None
    for place in (*reversed(path.parents), path):
        try:
            entry = await files.stat(str(place), user=user)
        except NotFoundError:
            return place
        if entry.file_type != "directory" or entry.owner_uid != 0 or entry.mode & 0o022:
            break
    return None


async def _grant(files: "AsyncFiles", path: PurePosixPath, user: str | None) -> None:
    """An image may have no chown. So the user makes it in an open directory, and root moves it."""
    opening = tarfile.TarInfo(f".spacebox-{uuid.uuid4().hex[:12]}")
    opening.type, opening.mode = tarfile.DIRTYPE, 0o1733
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(opening)
    place = path.parent / opening.name
    made = str(place / uuid.uuid4().hex)
    await files._put(archive.getvalue(), path=str(path.parent), user=_ROOT, format="tar")
    try:
        await files.mkdir(made, user=user)
        with suppress(ConflictError):  # Another upload has made it meanwhile.
            await files.rename(made, str(path), user=_ROOT)
    finally:
        with suppress(SpaceboxError):
            await files.remove(str(place), recursive=True, user=_ROOT)
