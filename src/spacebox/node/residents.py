"""The sandboxes that live in a directory: taking them over, and erasing one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
from pydantic import ValidationError

from spacebox.host import files
from spacebox.host.jail import Jail
from spacebox.model.errors import SpaceboxError, UnavailableError
from spacebox.model.ids import is_id
from spacebox.model.settings import Settings
from spacebox.node.network import Network
from spacebox.node.record import Record
from spacebox.node.sandbox import HostedSandbox, Surroundings

log = structlog.get_logger()

_SUSPENDS_AT_ONCE = 8

Residents = dict[str, HostedSandbox]


@asynccontextmanager
async def adopted(
    directory: Path, settings: Settings, network: Network
) -> AsyncIterator[tuple[Residents, Surroundings]]:
    """Adopt the VMs in `directory`, and leave them running at the end."""
    directory.mkdir(mode=0o700, exist_ok=True)
    residents: Residents = {}
    async with asyncio.TaskGroup() as tasks:
        surroundings = Surroundings(settings, tasks, asyncio.Queue(), network)
        try:
            places = [path for path in directory.iterdir() if is_id("sbx", path.name)]
            await asyncio.gather(*(_adopt(place, residents, surroundings) for place in places))
            yield residents, surroundings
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
                        await sandbox.stop(flush=True)

    async with adopted(directory, settings, Network(None, None)) as (residents, _):
        live = [sandbox for sandbox in residents.values() if sandbox.record.state == "live"]
        await asyncio.gather(*map(put_away, live))
    return problems


async def erase(place: Path) -> None:
    Record.erase(place)
    if jail := Jail.find(place):
        await jail.destroy()
    await asyncio.to_thread(files.remove_tree, place)


async def _adopt(place: Path, residents: Residents, surroundings: Surroundings) -> None:
    try:
        if (record := Record.read(place)) is None:
            await erase(place)
            return
        sandbox = residents[place.name] = HostedSandbox(place, record, surroundings)
        await sandbox.adopt()
    except (ValidationError, OSError):  # Left as it is: the others must still be served.
        log.exception("could not adopt a sandbox", sandbox_id=place.name)
