"""The sandboxes that live in a directory: taking them over, and erasing or keeping one."""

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
from spacebox.node.sandbox import unfinished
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
    """Adopt the VMs in `directory`, and leave them running at the end."""
    directory.mkdir(mode=0o700, exist_ok=True)
    residents: HostedSandboxes = {}
    async with asyncio.TaskGroup() as tasks:
        context = NodeContext(settings, tasks, asyncio.Queue(), network)
        try:
            await asyncio.gather(*map(_clear_up, unfinished.all_marked(directory)))
            places = [directory / each for each in ids_in(directory)]
            await asyncio.gather(*(adopt(place, residents, context) for place in places))
            yield residents, context
        finally:
            for sandbox in list(residents.values()):
                await sandbox.let_go(UnavailableError("the server is shutting down"))


async def suspend_all(directory: Path, settings: Settings, *, force: bool) -> list[str]:
    """Needs no images, runtime or database: the next server learns the states from the records.

    Returns what went wrong. One that can't be suspended runs on, or with `force` is stopped.
    """
    problems, turns = [], asyncio.Semaphore(_SUSPENDS_AT_ONCE)

    async def put_away(sandbox: HostedSandbox) -> None:
        async with turns:
            try:
                await sandbox.suspend()
            except (SpaceboxError, OSError) as error:
                problems.append(f"{sandbox.id} could not be suspended: {error}")
                if force:
                    with suppress(OSError):
                        try:
                            await sandbox.stop(flush=True)
                        except CapacityError:
                            await sandbox.stop(flush=False)
                        why = {"failure": STOPPED_BY_DOWN}
                        await sandbox.note(sandbox.record.model_copy(update=why))
                else:
                    await sandbox.wait_until_thawed()

    async with adopted(directory, settings, Network(None, None)) as (residents, _):
        live = [sandbox for sandbox in residents.values() if sandbox.record.state == "live"]
        await asyncio.gather(*map(put_away, live))
        for sandbox_id in ids_in(directory) - residents.keys():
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
    """If it is cut off, the next start finishes it."""
    with unfinished.marked(place):
        await erase(place)


def must_keep(place: Path) -> bool:
    """Whether it has lost its record, so that nobody can tell what it is a copy of."""
    return place.exists() and not (Record.is_readable(place) or unfinished.is_marked(place))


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


async def adopt(place: Path, residents: HostedSandboxes, context: NodeContext) -> None:
    """One that can't be is left as it is: the others must still be served."""
    try:
        if (record := Record.read(place)) is None:
            log.warning("could not adopt a sandbox", sandbox_id=place.name, why=NO_RECORD)
            return
        drivers.named(record.boot.runtime)  # A newer release may have started it.
        sandbox = residents[place.name] = HostedSandbox(place, record, context)
        await sandbox.adopt()
    except ValidationError:  # Its text would show the record's `env`.
        log.warning("could not adopt a sandbox", sandbox_id=place.name, why=NO_RECORD)
    except (OSError, FailedPreconditionError) as error:
        log.warning("could not adopt a sandbox", sandbox_id=place.name, why=str(error))


async def _clear_up(place: Path) -> None:
    """A create or a delete was cut off. If it has a record, it is whole all the same."""
    try:
        with suppress(ValidationError):
            if Record.read(place) is None:
                await erase(place)
        unfinished.unmark(place)
    except OSError as error:
        log.warning("could not erase a sandbox", sandbox_id=place.name, why=str(error))
