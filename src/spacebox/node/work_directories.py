"""Temporary directories in the home, for builds, uploads and pulls."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.host.disk import space
from spacebox.host.isolation.jail import Jail
from spacebox.runtime import drivers
from spacebox.util.tasks import uninterrupted


@asynccontextmanager
async def temporary(paths: Paths, purpose: str, prefix: str | None = None) -> AsyncIterator[Path]:
    """The body is cancelled if the disk fills. `purpose` names the work in that error."""
    space.check_usable(paths.builds)
    paths.builds.mkdir(mode=0o700, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=paths.builds))
    try:
        async with space.watched(directory, purpose):
            yield directory
    finally:
        await uninterrupted(sweep(directory))


async def sweep(directory: Path) -> None:
    """End every guest and helper program under `directory`, and delete it."""
    for place in (directory, *directory.rglob("*/")):
        if place.is_dir() and not await drivers.destroy(place) and (helper := Jail.find(place)):
            await helper.destroy()
    await asyncio.to_thread(files.remove_tree, directory)
