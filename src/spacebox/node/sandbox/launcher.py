"""Brings a sandbox's VM up, as far as its first command."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from spacebox.config.settings import Settings
from spacebox.gateway.transport import certificates
from spacebox.host import files
from spacebox.host.checksums import folders, verify
from spacebox.host.checksums.verify import Checksums
from spacebox.images.templates import Config, Manifest
from spacebox.model.errors import (
    BuildError,
    FailedPreconditionError,
    ForbiddenError,
    NotFoundError,
    UnavailableError,
)
from spacebox.model.ids import new_id
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.spec import BootInfo, BootMode, SandboxConfig, Shape
from spacebox.model.templates.builds import LATEST, TemplateReference
from spacebox.model.templates.built_in import canonical
from spacebox.node.agent.client import Agent
from spacebox.node.agent.processes import GuestProcesses
from spacebox.node.host_assets import HostAssets
from spacebox.node.integrity import links
from spacebox.node.integrity.verifier import Verifier
from spacebox.node.network import trust
from spacebox.node.network.manager import Network, Sockets
from spacebox.node.sandbox import start_command
from spacebox.node.sandbox.bring_up import bringing_up
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import datasets, drives, snapshot_format
from spacebox.node.storage.datasets import Mounts
from spacebox.runtime.base import Instance, InstanceError, InstanceSpec
from spacebox.util.vault import EnvVault

log = structlog.get_logger()

_REHEARSALS = 3


@dataclass(frozen=True)
class Launched:
    instance: Instance
    agent: Agent
    record: Record
    # What it is to trust, if it has yet to be introduced.
    certificates: str | None = None


@dataclass(frozen=True)
class Warm:
    """A paused VM that has served nobody."""

    instance: Instance
    agent: Agent
    # For the gateway. Until it has them, nothing accepts a connection there.
    sockets: Sockets
    checksums: Checksums

    def abandon(self) -> None:
        self.agent.link.close(UnavailableError("the VM is gone"))
        self.sockets.close()


Take = Callable[[str, Shape], Warm | None]


@dataclass(frozen=True)
class Launcher:
    host: HostAssets
    settings: Settings
    network: Network
    extra_roots: str
    vault: EnvVault

    @property
    def verifier(self) -> Verifier:
        return Verifier(self.host)

    async def create(
        self, sandbox_id: str, config: SandboxConfig, directory: Path, take: Take
    ) -> Launched:
        template, manifest, checksums = await self._resolve(config)
        mounts = config.datasets
        vm = drives.instance_spec(directory, config.shape, datasets=bool(mounts))
        pooled = restored = None
        began, has_bases = time.monotonic(), self.host.runtime.capabilities.base_snapshots
        if has_bases:
            try:
                warm = None if mounts else take(template, config.shape)
                pooled = await self._take_over(warm, vm, checksums)
                restored = pooled or await self._restore(vm, template, checksums, mounts)
            except InstanceError as error:
                log.warning(
                    "no usable base snapshot; booting cold",
                    sandbox_id=sandbox_id,
                    why=error.message,
                )
        mode: BootMode = "snapshot" if restored else "cold"
        if restored:
            instance, agent, checksums = restored
        else:
            await asyncio.to_thread(self._lay_out, vm, template, None, mounts)
            if found := await verify.find_faults(directory, checksums):
                message = f"an image has just changed: {verify.describe(found)}; try again"
                raise UnavailableError(message)
            instance, agent = await self._boot(vm, manifest, mounts)
            if has_bases:  # The host can run a VM, so the snapshot may have been at fault.
                await self.host.bases.note_failure(template, config.shape, bool(mounts), began)
        record = Record(
            shape=config.shape,
            user=manifest.user,
            env=trust.GUEST_ENVIRONMENT | manifest.env,
            sealed_env=config.sealed_env,
            workdir=manifest.workdir,
            service=manifest.service,
            interpreter=manifest.interpreter,
            hardware_only=config.hardware_only,
            boot=self._describe(mode, manifest.digest, mounts),
            compatibility=self.host.runtime.compatibility,
            checksums=checksums,
        )
        # A pooled VM answered the same just before its pause, so only its first command need wait.
        return Launched(instance, agent, record, self.certificates(directory) if pooled else None)

    async def start(self, sandbox_id: str, directory: Path, record: Record) -> Launched:
        """Boot from the sandbox's own disk."""
        checksums = await self.verifier.for_boot(directory, record)
        for name in record.layout.shared:  # A guest that boots has no base.
            files.unlink(directory / name)
        config = Config(
            user=record.user,
            env=record.full_env(self.vault),
            workdir=record.workdir,
            service=record.service,
            interpreter=record.interpreter,
        )
        mounts = record.boot.datasets
        vm = drives.instance_spec(directory, record.shape, datasets=bool(mounts))
        instance, agent = await self._boot(vm, config, mounts)
        boot = self._describe("cold", record.boot.template_digest, mounts)
        changes: dict[str, object] = {"boot": boot, "state": "live", "failure": None}
        changes |= {"compatibility": self.host.runtime.compatibility, "checksums": checksums}
        (directory / links.BOOT_ANYWAY).unlink(missing_ok=True)
        return Launched(instance, agent, record.model_copy(update=changes))

    async def load(
        self, sandbox_id: str, directory: Path
    ) -> tuple[Instance, snapshot_format.Manifest]:
        """A suspended sandbox's VM, paused. Nothing starts unless all of it is sound."""
        folder, runtime = directory / snapshot_format.SUSPENDED, self.host.runtime
        manifest = snapshot_format.Manifest.read(folder)
        manifest.check_restorable(runtime.compatibility)
        await asyncio.to_thread(manifest.verify, folder)
        await self.verifier.check_wakeable(directory, Record.read(directory) or manifest.record)
        for name in manifest.shared_files:  # The runtime opens them in the sandbox's directory.
            await asyncio.to_thread(links.replace, folder / name, directory / name)
        record = manifest.record
        vm = drives.instance_spec(directory, record.shape, datasets=bool(record.boot.datasets))
        return await runtime.restore(vm, folder), manifest

    async def warm(self, directory: Path, template: str, shape: Shape) -> Warm:
        """The work that a create would do, once through, so that the real one finds it cached."""
        vm = drives.instance_spec(directory, shape, datasets=False)
        checksums = await self.verifier.for_create(template)
        manifest = self.host.assets.manifest(template)
        instance, checksums = await self._restore_base(vm, template, checksums)
        async with bringing_up(
            instance, self.settings, self.settings.agent_timeout_seconds
        ) as agent:
            processes = GuestProcesses(agent, manifest.user, trust.GUEST_ENVIRONMENT | manifest.env)
            for name in (new_id("warm") for _ in range(_REHEARSALS)):
                await agent.initialise(name, self.certificates(directory), self.settings)
                with suppress(NotFoundError, ForbiddenError):
                    await processes.run(name, Command(["sh", "-c", "echo"], timeout=60))
            await agent.prepare_for_snapshot()
            await instance.pause()
            return Warm(
                instance, agent, await self.network.prepare(instance.network_namespace), checksums
            )

    async def _resolve(self, config: SandboxConfig) -> tuple[str, Manifest, Checksums]:
        reference = TemplateReference.parse(config.template)
        key = config.release or canonical(reference.name)
        checksums = await self.verifier.for_create(key, config.datasets)
        manifest = self.host.assets.manifest(key)
        if not config.release and not reference.names(manifest.digest, [LATEST]):
            message = f"template {reference.name} has no such release"
            raise FailedPreconditionError(message, reason="template_release_not_found")
        return key, manifest, checksums

    def _describe(self, mode: BootMode, digest: str, mounts: Mounts) -> BootInfo:
        runtime = self.host.runtime
        return BootInfo(runtime.name, runtime.accelerator, mode, digest, mounts)

    async def _take_over(
        self, warm: Warm | None, vm: InstanceSpec, current: Checksums
    ) -> tuple[Instance, Agent, Checksums] | None:
        if warm is None:
            return None
        with ExitStack() as on_failure:
            on_failure.callback(warm.abandon)
            files.remove_tree(vm.directory)
            try:
                instance = warm.instance.move(vm.directory)
            except OSError as error:  # As when the sandboxes have a filesystem of their own.
                log.warning("a pooled VM could not be moved to the sandboxes", why=error.strerror)
                await warm.instance.destroy()
                await asyncio.to_thread(files.remove_tree, warm.instance.directory)
                return None
            try:
                if not current.items() <= warm.checksums.items():
                    raise InstanceError("its images have been replaced")
                await _check_links(vm, warm.checksums)
                async with self._plugged(vm, instance, warm.sockets):
                    await instance.resume()
            except (InstanceError, UnavailableError) as error:
                log.warning("a pooled VM had failed", why=error.message)
                await instance.destroy()
                return None
            on_failure.pop_all()
        return instance, warm.agent, warm.checksums

    async def _restore(
        self, vm: InstanceSpec, template: str, checksums: Checksums, mounts: Mounts
    ) -> tuple[Instance, Agent, Checksums]:
        instance, checksums = await self._restore_base(vm, template, checksums, mounts)
        seconds = self.settings.agent_timeout_seconds
        agent = await self._initialise(instance, vm, seconds, mounts=mounts)
        self.host.bases.note_success(template, vm.shape, bool(mounts))
        return instance, agent, checksums

    async def _restore_base(
        self, vm: InstanceSpec, template: str, checksums: Checksums, mounts: Mounts = ()
    ) -> tuple[Instance, Checksums]:
        """The checksums gain that of the base's memory."""
        runtime = self.host.runtime
        base = await self.host.bases.get(template, vm.shape, bool(mounts))
        try:
            await asyncio.to_thread(self._lay_out, vm, template, base, mounts)
            of_base = links.only(await folders.verified(base), runtime.layout.base)
        except (FileNotFoundError, folders.DamagedError) as error:
            raise InstanceError("the base snapshot was evicted or damaged") from error
        await _check_links(vm, checksums | of_base)
        shared = links.only(of_base, runtime.layout.shared)
        return await runtime.start_from_base(vm), checksums | shared

    async def _boot(
        self, vm: InstanceSpec, config: Config, mounts: Mounts
    ) -> tuple[Instance, Agent]:
        instance, seconds = (
            await self.host.runtime.boot(vm),
            self.settings.boot_timeout_seconds,
        )
        return instance, await self._initialise(instance, vm, seconds, booted=config, mounts=mounts)

    async def _initialise(
        self,
        instance: Instance,
        vm: InstanceSpec,
        seconds: float,
        booted: Config | None = None,
        mounts: Mounts = (),
    ) -> Agent:
        async with (
            self._plugged(vm, instance) as plugging,
            bringing_up(instance, self.settings, seconds) as agent,
        ):
            # One that has run before must boot, even if it has spoilt a mount point since.
            has_run = bool(booted and Record.read(vm.directory))
            await datasets.mount(agent, mounts, or_go_on=has_run)
            await agent.initialise(vm.name, self.certificates(vm.directory), self.settings)
            await plugging
            if booted:
                try:
                    await start_command.start_service(agent, booted)
                except BuildError:  # Its owner needs the sandbox to find out why.
                    log.warning("a template's service is not ready", sandbox_id=vm.name)
                await start_command.start_interpreter(agent, booted)
        return agent

    @asynccontextmanager
    async def _plugged(
        self, vm: InstanceSpec, instance: Instance, sockets: Sockets | None = None
    ) -> AsyncIterator[asyncio.Task[None]]:
        """The gateway is told while the body wakes the guest."""
        plugging = asyncio.create_task(
            self.network.attach(vm.directory, instance.network_namespace, sockets)
        )
        try:
            yield plugging
            await plugging
        except BaseException as error:
            plugging.cancel()
            await asyncio.gather(plugging, return_exceptions=True)
            if isinstance(error, Exception):
                await self.network.detach(vm.name)
            raise

    def certificates(self, directory: Path) -> str:
        return certificates.certificate_of(trust.authority_in(directory)) + self.extra_roots

    def _lay_out(self, vm: InstanceSpec, template: str, base: Path | None, mounts: Mounts) -> None:
        """The sandbox gets its own links, so that it outlives the images and base it came from."""
        files.remove_tree(directory := vm.directory)
        directory.mkdir(mode=0o700)
        assets = self.host.assets
        files.link_or_copy(assets.image(template), vm.image.file)
        datasets.lay_out(directory, mounts, assets)
        self.host.runtime.prepare(vm, assets.system, base)


async def _check_links(vm: InstanceSpec, expected: Checksums) -> None:
    """What they were made from may have been damaged or replaced since it was verified."""
    if found := await verify.find_faults(vm.directory, expected):
        raise InstanceError(verify.describe(found))
