"""The VM in which a stage's steps run. It is jailed and filtered as any sandbox is."""

import asyncio
import base64
import codecs
import posixpath
import tarfile
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from spacebox.guest import wire
from spacebox.guest.net import trust_paths
from spacebox.images.actions import Gather, Place
from spacebox.images.templates import ROOT
from spacebox.model.errors import BuildError
from spacebox.model.ids import new_id
from spacebox.model.network.suggestions import allow_flag
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import Download, Upload
from spacebox.model.sandbox.spec import Shape
from spacebox.model.templates.builds import UNDATED
from spacebox.node.agent.client import Agent, Reply
from spacebox.node.agent.files import GuestFiles
from spacebox.node.agent.processes import GuestProcesses
from spacebox.node.builds.workspace import Workspace
from spacebox.node.network import traffic
from spacebox.node.sandbox.scratch import ScratchGuests
from spacebox.runtime.base import Instance

_DENIALS_LISTED = 10


@dataclass(frozen=True)
class _Placing(Upload):
    build: str = "place"
    owner: str | None = None
    chmod: str | None = None
    single_file: bool = False
    below: str | None = None
    undated: int = UNDATED


@dataclass(frozen=True)
class _Packing(Download):
    build: str = "layer"
    sources: tuple[str, ...] = ()
    parents: bool = False
    exclude: tuple[tuple[str, bool], ...] = ()


class _Found(Reply):
    single_file: bool


@dataclass(frozen=True)
class BuildGuest:
    workspace: Workspace
    agent: Agent
    directory: Path

    async def run(self, command: Command, *, offline: bool) -> str | None:
        """Return how it failed, if it did."""
        if offline:
            await self.agent.call("step_offline")
        env = trust_paths.ENVIRONMENT | self.workspace.spec.egress.ruleset.placeholders
        processes, name = GuestProcesses(self.agent, ROOT, env), new_id("step")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        end = await processes.run(
            name, command, lambda data: self.workspace.log(decoder.decode(data))
        )
        await processes.kill(name)  # End what it left running, as Docker does.
        how = "ran out of memory" if end.out_of_memory else f"ended with code {end.code}"
        return f"it {how}{'' if offline else self._denials()}" if end.code else None

    async def place(self, place: Place) -> None:
        dest, content = place.dest, self._content(place)
        if place.blob or place.inline_base64 is not None:
            dest = posixpath.join(posixpath.dirname(dest), "")
        upload = _Placing(
            dest,
            chmod=place.chmod,
            owner=place.owner,
            single_file=place.single_file,
            below=place.below,
        )
        await self.files.upload(upload, content, None)

    async def make_directory(self, path: str, owner: str, chmod: str) -> None:
        parent, name = posixpath.split(path)
        member = tarfile.TarInfo(name)
        member.type = tarfile.DIRTYPE

        async def archive() -> AsyncIterator[bytes]:
            yield member.tobuf() + bytes(2 * tarfile.BLOCKSIZE)

        await self.files.upload(_Placing(f"{parent}/", owner=owner, chmod=chmod), archive(), None)

    def layer(self) -> AsyncGenerator[bytes, None]:
        """Return a tar of all that has changed since the last layer."""
        return self.files.download(_Packing("/"))

    async def gather(self, gather: Gather) -> tuple[bool, AsyncGenerator[bytes, None]]:
        """Return whether the sources are a single file, and their archive."""
        sources, parents = gather.sources, gather.parents
        found = await self.agent.ask(_Found, "match", sources=sources, parents=parents)
        packing = _Packing(
            "/", build="gather", sources=sources, parents=parents, exclude=gather.exclude
        )
        return found.single_file, self.files.download(packing)

    @property
    def files(self) -> GuestFiles:
        return GuestFiles(self.agent, ROOT)

    async def _content(self, place: Place) -> AsyncIterator[bytes]:
        if place.archive:
            async for piece in _pieces(await self.workspace.blob(place.archive)):
                yield piece
            return
        member = tarfile.TarInfo(posixpath.basename(place.dest))
        member.mtime = int(time.time())
        if place.blob:
            member.size = (path := await self.workspace.blob(place.blob)).stat().st_size
            yield member.tobuf()
            async for piece in _pieces(path):
                yield piece
        elif place.inline_base64 is not None:
            member.size = len(data := base64.b64decode(place.inline_base64))
            yield member.tobuf() + data
        yield bytes(-member.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)

    def _denials(self) -> str:
        contacts = traffic.contacts(self.directory).contacts
        connected = {each.host for each in contacts if each.port}
        wanted = (allow_flag(each) for each in contacts if each.port or each.host not in connected)
        flags = [f"--allow '{each}'" for each in dict.fromkeys(filter(None, wanted))]
        hint = " ".join(flags[:_DENIALS_LISTED])
        return f"\nThe build's network policy denied it something; to allow: {hint}" if hint else ""


@asynccontextmanager
async def booted(workspace: Workspace, image: Path) -> AsyncIterator[BuildGuest]:
    settings, network = workspace.settings, workspace.network
    async with _scratch_guest(workspace, image, workspace.spec.build_shape) as (instance, agent):
        directory = instance.directory
        try:
            await network.set_egress(directory.name, workspace.spec.egress)
            await network.attach(directory, instance.network_namespace)
            certificates = workspace.roots.for_guest(directory)
            agent.set_identity(workspace.spec.id, settings, certificates, for_build=True)
            await agent.wait_for_identity()
            await agent.call("mark")
            yield BuildGuest(workspace, agent, directory)
        finally:
            await network.forget(directory.name)


@asynccontextmanager
async def on_disk(
    workspace: Workspace, image: Path, disk: Path, shape: Shape
) -> AsyncIterator[AsyncGenerator[bytes, None]]:
    """Yield a layer of all that is on a sandbox's disk. The VM runs none of it."""
    shape = replace(workspace.spec.build_shape, disk_mib=shape.disk_mib)
    async with _scratch_guest(workspace, image, shape, disk) as (_, agent):
        # With no certificates, it stops trusting the sandbox's own CA.
        agent.set_identity(workspace.spec.id, workspace.settings, "", for_build=True)
        await agent.wait_for_identity()
        yield GuestFiles(agent, ROOT).download(_Packing("/", build="disk"))


@asynccontextmanager
async def _scratch_guest(
    workspace: Workspace, image: Path, shape: Shape, disk: Path | None = None
) -> AsyncIterator[tuple[Instance, Agent]]:
    host, settings = workspace.host, workspace.settings
    if not host.runtime.capabilities.builds:
        raise BuildError(f"this host's runtime, {host.runtime.name}, can't run build steps")
    await host.built_ins.ensure_system()
    async with ScratchGuests(workspace.scratch(), settings).guest(
        host.runtime, host.assets.system, image, shape, settings.boot_timeout_seconds, disk=disk
    ) as started:
        yield started


async def _pieces(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while piece := await asyncio.to_thread(file.read, wire.MAX_DATA):
            yield piece
