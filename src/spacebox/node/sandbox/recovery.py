"""Adopts the sandboxes that an earlier server left, and erases or sets aside their directories."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
from pydantic import ValidationError

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.model.errors import (
    CapacityError,
    FailedPreconditionError,
    SpaceboxError,
    UnavailableError,
)
from spacebox.model.ids import is_id, new_uuid
from spacebox.model.sandbox.lifecycle import STOPPED_BY_DOWN
from spacebox.node.network.manager import Network
from spacebox.node.sandbox import incomplete_marks
from spacebox.node.sandbox.hosted import HostedSandbox, NodeContext
from spacebox.node.sandbox.state_file import Record
from spacebox.runtime import drivers

log = structlog.get_logger()

_SUSPENDS_AT_ONCE = 8

NO_RECORD = (
    "its sandbox.json is missing or damaged. Its disk is kept, and `spacebox doctor` on its host "
    "says how to recover it"
)

HostedSandboxes = dict[str, HostedSandbox]


@asynccontextmanager
async def adopted(
    directory: Path, settings: Settings, network: Network
) -> AsyncIterator[tuple[HostedSandboxes, NodeContext]]:
    """Adopt the sandboxes in `directory`, and leave them running at the end."""
    directory.mkdir(mode=0o700, exist_ok=True)
    sandboxes: HostedSandboxes = {}
    async with asyncio.TaskGroup() as tasks:
        context = NodeContext(settings, tasks, asyncio.Queue(), network)
        try:
            await asyncio.gather(*map(_clean_up, incomplete_marks.all_marked(directory)))
            places = [directory / each for each in ids_in(directory)]
            await asyncio.gather(*(adopt(place, sandboxes, context) for place in places))
            yield sandboxes, context
        finally:
            for sandbox in list(sandboxes.values()):
                await sandbox.detach(UnavailableError("the server is shutting down"))


async def suspend_all(directory: Path, settings: Settings, *, force: bool) -> list[str]:
    """Suspend every live sandbox while no server runs, and return what went wrong.

    One that can't be suspended runs on, or with `force` is stopped. This needs no database, since
    the next server learns the states from the records.
    """
    problems, slots = [], asyncio.Semaphore(_SUSPENDS_AT_ONCE)

    async def suspend(sandbox: HostedSandbox) -> None:
        async with slots:
            try:
                await sandbox.suspend()
            except (SpaceboxError, OSError) as error:
                problems.append(f"{sandbox.id} could not be suspended: {error}")
                if force:
                    with suppress(OSError):
                        try:
                            await sandbox.stop(flush=True, reason=STOPPED_BY_DOWN)
                        except CapacityError:
                            await sandbox.stop(flush=False, reason=STOPPED_BY_DOWN)
                else:
                    await sandbox.wait_until_thawed()

    async with adopted(directory, settings, Network(None, None)) as (sandboxes, _):
        live = [sandbox for sandbox in sandboxes.values() if sandbox.is_live]
        await asyncio.gather(*map(suspend, live))
        for sandbox_id in ids_in(directory) - sandboxes.keys():
            if instance := drivers.find(directory / sandbox_id):
                problems.append(f"{sandbox_id} could not be suspended: {NO_RECORD}")
                if force:
                    await instance.destroy()
    return problems


async def erase(place: Path) -> None:
    Record.erase(place)
    await drivers.destroy(place)
    await asyncio.to_thread(files.remove_tree, place)


async def delete(place: Path) -> None:
    """Erase it. If this is cut off, the next server finishes it."""
    with incomplete_marks.marked(place):
        await erase(place)


def must_keep(place: Path) -> bool:
    """Whether it has lost its record, so that nobody can tell what it is a copy of."""
    return place.exists() and not (Record.is_readable(place) or incomplete_marks.is_marked(place))


async def set_aside(place: Path, orphans: Path) -> None:
    if not place.exists():
        return
    await drivers.destroy(place)  # It has no record, or may not run even to be suspended.
    orphans.mkdir(mode=0o700, exist_ok=True)
    if (target := orphans / place.name).exists():
        target = orphans / f"sbx_{new_uuid()}"
    place.rename(target)
    log.warning(
        "kept a sandbox that the database does not account for; see `spacebox doctor`",
        sandbox_id=place.name,
        path=str(target),
    )


def ids_in(directory: Path) -> set[str]:
    return {path.name for path in directory.glob("*") if is_id("sbx", path.name)}


async def adopt(place: Path, sandboxes: HostedSandboxes, context: NodeContext) -> None:
    """Add it to `sandboxes`. A failure is only logged, since the others must still be served."""
    try:
        if (record := Record.read(place)) is None:
            log.warning("could not adopt a sandbox", sandbox_id=place.name, why=NO_RECORD)
            return
        drivers.named(record.boot.runtime)  # A newer release may have started it.
        sandbox = sandboxes[place.name] = HostedSandbox(place, record, context)
        await sandbox.adopt()
    except ValidationError:  # Its text would show the record's `env`.
        log.warning("could not adopt a sandbox", sandbox_id=place.name, why=NO_RECORD)
    except (OSError, FailedPreconditionError) as error:
        log.warning("could not adopt a sandbox", sandbox_id=place.name, why=str(error))


async def _clean_up(place: Path) -> None:
    """Clean up after a create or a delete that was cut off. With a record, it is intact."""
    try:
        with suppress(ValidationError):
            if Record.read(place) is None:
                await erase(place)
        incomplete_marks.unmark(place)
    except OSError as error:
        log.warning("could not erase a sandbox", sandbox_id=place.name, why=str(error))
