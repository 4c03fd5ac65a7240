"""Repairs a sandbox's damaged files from the cluster's storage.

A file is replaced only by one with the checksum that was recorded for it, so no work can be lost.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from spacebox.host import files
from spacebox.host.checksums import verify
from spacebox.model.cluster import FencingToken
from spacebox.model.errors import FailedPreconditionError, NotFoundError
from spacebox.model.network.rules import EgressConfig
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import BootInfo
from spacebox.node.cluster.storage_cache import StorageCache
from spacebox.node.integrity import links
from spacebox.node.local import LocalNode
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshot_format import SUSPENDED, Manifest
from spacebox.node.storage.snapshots import INCOMING


async def restore(
    node: LocalNode, cache: StorageCache, token: FencingToken, egress: EgressConfig
) -> BootInfo:
    return await _repairing(
        lambda: node.restore(token.sandbox_id, token.config, egress), cache, token
    )


async def start(
    node: LocalNode, cache: StorageCache, token: FencingToken, egress: EgressConfig
) -> BootInfo:
    """The node alone would give up damaged memory, of which storage has a sound copy."""
    if (report := await node.report(token.sandbox_id)) and report.state is State.SUSPENDED:
        with suppress(FailedPreconditionError):
            return await restore(node, cache, token, egress)
    return await _repairing(
        lambda: node.start(token.sandbox_id, token.config, egress), cache, token
    )


async def _repairing(
    method: Callable[[], Awaitable[BootInfo]], cache: StorageCache, token: FencingToken
) -> BootInfo:
    try:
        return await method()
    except FailedPreconditionError as error:
        if error.details.get("reason") not in links.DAMAGE_REASONS:
            raise
    await _repair(cache, token)
    return await method()


async def _repair(cache: StorageCache, token: FencingToken) -> None:
    """Repair what it can from storage. The sandbox must have no instance."""
    if (record := Record.read(directory := cache.paths.sandboxes / token.sandbox_id)) is None:
        return
    linked = links.only(record.checksums, record.image_files)
    if token.durable_id:
        with suppress(NotFoundError, FailedPreconditionError):
            async with cache.fetched(token.durable_id):
                folder = cache.paths.snapshots / token.durable_id
                stored = Manifest.read(folder)
                checksums = stored.record.checksums | stored.checksums
                copies = [(checksums[name], folder / name) for name in checksums]
                await links.repair(directory, linked, copies)
                if record.state == "suspended":
                    await _repair_memory(directory, folder, copies)
        return
    for key in filter(None, [token.config.release, *(each.key for each in record.boot.datasets)]):
        with suppress(NotFoundError, FailedPreconditionError):
            async with cache.fetched(key):
                await links.repair(
                    directory, linked, links.copies_in([cache.paths.templates / key])
                )


async def _repair_memory(directory: Path, stored: Path, copies: links.Copies) -> None:
    def link_disks() -> None:
        for name in manifest.disks:
            if not (folder / name).samefile(directory / name):
                files.unlink(incoming := directory / INCOMING[name])
                files.link_or_copy(folder / name, incoming)
                incoming.replace(directory / name)
                files.sync(directory)

    folder = directory / SUSPENDED
    try:
        manifest = Manifest.read(folder)
    except FailedPreconditionError:
        manifest = Manifest.read(stored)
        # Storage has the same checkpoint if the disks match, and so does a file that is its alone.
        faults = await verify.find_faults(folder, manifest.checksums)
        if faults.keys() & manifest.disks or faults.keys() >= set(manifest.own_files):
            return
        await asyncio.to_thread(manifest.write, folder)
    if not await links.repair(folder, manifest.checksums, copies):
        await asyncio.to_thread(link_disks)
