"""The framework's own snapshots, which are tar archives of the workspace."""

import asyncio
import io
import shutil
import tarfile
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from agents.sandbox.errors import WorkspaceArchiveReadError, WorkspaceArchiveWriteError
from agents.sandbox.session.tar_workspace import literal_tar_flags
from agents.sandbox.util.tar_utils import (
    UnsafeTarMemberError,
    prepare_tar_for_hydration,
    validate_tarfile,
)

from spacebox import AsyncSandbox, Limits
from spacebox.client.files.transfer.download_limits import MAX_BYTES
from spacebox.integrations.output import ClippedOutput

# GNU tar exits with 1 for this, though the archive is sound. A server's log is the usual cause.
_CHANGED = "file changed as we read it"
_MAX_COMPLAINT_CHARACTERS = 64 * 1024


async def pack(box: AsyncSandbox, root: Path, skipped: Collection[Path]) -> io.IOBase:
    excludes = [*literal_tar_flags(skipped), *(f"--exclude=./{p.as_posix()}" for p in skipped)]
    process = await box.start(
        ["tar", *excludes, "-cf", "-", "."],
        cwd=root.as_posix(),
        user="root",
        limits=Limits(output_bytes=MAX_BYTES),
    )
    process.lossless = True
    complaints = ClippedOutput(_MAX_COMPLAINT_CHARACTERS)
    with ExitStack() as on_failure:
        archive = on_failure.enter_context(tempfile.TemporaryFile())
        async for output in process:
            if output.stream == "stdout":
                archive.write(output.data)
            else:
                complaints.add(output.text)
        result, lines = await process.wait(), str(complaints).splitlines()
        only_changed = result.exit_code == 1 and lines and all(_CHANGED in each for each in lines)
        if result.exit_code != 0 and not only_changed:
            context = {"reason": result.reason, "stderr": str(complaints)}
            raise WorkspaceArchiveReadError(path=root, context=context)
        on_failure.pop_all()
    archive.seek(0)
    return cast(io.IOBase, archive)


async def unpack(box: AsyncSandbox, root: Path, data: io.IOBase) -> None:
    with tempfile.TemporaryFile() as copy:
        try:
            archive = await asyncio.to_thread(_checked, data, copy)
        except (UnsafeTarMemberError, tarfile.TarError) as error:
            context = {"reason": "unsafe_or_invalid_tar", "detail": str(error)}
            raise WorkspaceArchiveWriteError(path=root, context=context, cause=error) from error
        with archive:
            result = await box.run(
                ["tar", "-xf", "-"],
                stdin=archive,
                cwd=root.as_posix(),
                user="root",
                limits=Limits(output_bytes=_MAX_COMPLAINT_CHARACTERS),
            )
    if result.exit_code != 0:
        raise WorkspaceArchiveWriteError(path=root, context={"stderr": result.stderr})


def _checked(data: io.IOBase, copy: IO[bytes]) -> IO[bytes]:
    """Apply the framework's rules, which need a file that can be read twice."""
    shutil.copyfileobj(data, copy)
    copy.seek(0)
    with tarfile.open(fileobj=copy, mode="r:") as tar:
        validate_tarfile(tar)
    return cast(IO[bytes], prepare_tar_for_hydration(cast(io.IOBase, copy)))
