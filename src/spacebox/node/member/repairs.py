"""Repairs a sandbox's damaged files from the cluster's storage.

A file is replaced only by one with the checksum that was recorded for it, so no work can be lost.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

from spacebox.host import files
from spacebox.model.cluster import Ticket
from spacebox.model.errors import FailedPreconditionError, NotFoundError
from spacebox.node.integrity import links
from spacebox.node.member.depot import Depot
from spacebox.node.record import Record
from spacebox.node.saved import SUSPENDED, Manifest
from spacebox.vmm.runtime import DISK, MEMORY


async def repair(depot: Depot, ticket: Ticket) -> None:
    """As far as it can. The sandbox has no VM."""
    spec = ticket.spec
    if (record := Record.read(directory := depot.paths.sandboxes / spec.id)) is None:
        return
    linked = {name: checksum for name, checksum in record.checksums.items() if name != MEMORY}
    if ticket.durable_id:
        with suppress(NotFoundError, FailedPreconditionError):
            async with depot.holding(ticket.durable_id):
                folder = depot.paths.snapshots / ticket.durable_id
                stored = Manifest.read(folder)
                checksums = stored.record.checksums | stored.checksums
                copies = [(checksum, folder / name) for name, checksum in checksums.items()]
                await links.repair(directory, linked, copies)
                if record.state == "suspended":
                    await _repair_memory(directory, copies)
        return
    for key in filter(None, [spec.release, *(each.key for each in record.boot.datasets)]):
        with suppress(NotFoundError, FailedPreconditionError):
            async with depot.holding(key):
                await links.repair(
                    directory, linked, links.copies_in([depot.paths.templates / key])
                )


async def _repair_memory(directory: Path, copies: links.Copies) -> None:
    def link_disk() -> None:
        if not (folder / DISK).samefile(directory / DISK):
            files.unlink(incoming := directory / f"{DISK}.incoming")
            files.link_or_copy(folder / DISK, incoming)
            incoming.replace(directory / DISK)
            files.sync(directory)

    folder = directory / SUSPENDED
    if not await links.repair(folder, Manifest.read(folder).checksums, copies):
        await asyncio.to_thread(link_disk)
