"""The VM in which a stage's steps run. It is jailed and filtered as any sandbox is."""

import asyncio
import base64
import codecs
import posixpath
import tarfile
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from spacebox.guest import wire
from spacebox.guest.net import trust_paths
from spacebox.images.plan import ROOT, Place
from spacebox.model.errors import BuildError
from spacebox.model.ids import new_id
from spacebox.model.network.suggestions import allow_flag
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import Download, Upload
from spacebox.node.agent.client import Agent, Reply
from spacebox.node.agent.files import GuestFiles
from spacebox.node.agent.processes import GuestProcesses
from spacebox.node.builds.workspace import Workspace
from spacebox.node.network import traffic
from spacebox.node.sandbox.scratch import ScratchGuests

_DENIALS_LISTED = 10


@dataclass(frozen=True)
class _Placing(Upload):
    build: str = "place"
    owner: str | None = None
    single_file: bool = False
    below: str | None = None


@dataclass(frozen=True)
class _Packing(Download):
    build: str = "layer"
    sources: tuple[str, ...] = ()


class _Found(Reply):
    single_file: bool


@dataclass(frozen=True)
class BuildGuest:
    workspace: Workspace
    agent: Agent
    directory: Path

    async def run(self, command: Command) -> None:
        env = trust_paths.ENVIRONMENT | self.workspace.spec.egress.ruleset.placeholders
        processes, name = GuestProcesses(self.agent, ROOT, env), new_id("step")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        end = await processes.run(
            name, command, lambda data: self.workspace.log(decoder.decode(data))
        )
        await processes.kill(name)  # End what it left running, as Docker does.
        if end.code:
            how = "ran out of memory" if end.out_of_memory else f"ended with code {end.code}"
            raise BuildError(f"it {how}{self._denials()}")

    async def place(self, place: Place) -> None:
        dest, content = place.dest, self._content(place)
        if place.blob or place.inline_base64 is not None:
            dest = posixpath.join(posixpath.dirname(dest), "")
        upload = _Placing(
            dest,
            mode=place.mode,
            owner=place.owner,
            single_file=place.single_file,
            below=place.below,
        )
        await self._files.upload(upload, content, None)

    def layer(self) -> AsyncGenerator[bytes, None]:
        """Return a tar of all that has changed since the last layer."""
        return self._files.download(_Packing("/"))

    async def gather(self, sources: tuple[str, ...]) -> tuple[bool, AsyncGenerator[bytes, None]]:
        """Return whether `sources` are a single file, and their archive."""
        found = await self.agent.ask(_Found, "match", sources=sources)
        packing = _Packing("/", build="gather", sources=sources)
        return found.single_file, self._files.download(packing)

    @property
    def _files(self) -> GuestFiles:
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
    host, settings, network = workspace.host, workspace.settings, workspace.network
    if not host.runtime.capabilities.builds:
        raise BuildError(f"this host's runtime, {host.runtime.name}, can't run build steps")
    await host.built_ins.ensure_system()
    async with ScratchGuests(workspace.scratch(), settings).guest(
        host.runtime,
        host.assets.system,
        image,
        workspace.spec.build_shape,
        settings.boot_timeout_seconds,
    ) as (instance, agent):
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


async def _pieces(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while piece := await asyncio.to_thread(file.read, wire.MAX_DATA):
            yield piece
