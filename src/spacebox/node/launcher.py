"""Brings a sandbox's VM up, as far as its first command."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import structlog

from spacebox.gateway import certificates
from spacebox.host import files
from spacebox.images.disk import format_disk
from spacebox.images.templates import Manifest
from spacebox.model.errors import FailedPreconditionError, NotFoundError
from spacebox.model.settings import Settings
from spacebox.model.values import Boot, BootMode, SandboxSpec, Shape
from spacebox.node import trust
from spacebox.node.agent import Agent
from spacebox.node.equipment import Equipment
from spacebox.node.guest import bringing_up, link_files
from spacebox.node.network import Network
from spacebox.node.record import Record
from spacebox.vmm.runtime import DEVICES, DISK, MEMORY, Machine, VmError, VmSpec

log = structlog.get_logger()


@dataclass(frozen=True)
class Launched:
    machine: Machine
    agent: Agent
    record: Record


@dataclass(frozen=True)
class Launcher:
    equipment: Equipment
    settings: Settings
    network: Network
    extra_roots: str

    async def create(self, spec: SandboxSpec, directory: Path) -> Launched:
        self._check_isolation(spec.hardware_only)
        template, manifest = self._resolve(spec.template)
        vm = VmSpec(spec.id, directory, spec.shape)
        mode: BootMode = "snapshot"
        try:
            machine, agent = await self._restore(vm, template)
        except VmError as error:
            log.warning("no usable base snapshot; booting cold", sandbox=spec.id, why=error.message)
            await asyncio.to_thread(self._lay_out, directory, template, spec.shape, None)
            machine, agent = await self._boot(vm)
            mode = "cold"
            # The host can run a VM, so it was the snapshot that was at fault.
            await self.equipment.bases.discard(template, spec.shape)
        record = Record(
            shape=spec.shape,
            user=manifest.user,
            env=trust.GUEST_ENVIRONMENT | manifest.env | spec.env,
            hardware_only=spec.hardware_only,
            boot=self._describe(mode, manifest.digest),
        )
        return Launched(machine, agent, record)

    async def start(self, sandbox_id: str, directory: Path, record: Record) -> Launched:
        """Boot from the sandbox's own disk."""
        self._check_isolation(record.hardware_only)
        machine, agent = await self._boot(VmSpec(sandbox_id, directory, record.shape))
        boot = self._describe("cold", record.boot.template_digest)
        changes = {"boot": boot, "state": "live", "failure": None}
        return Launched(machine, agent, record.model_copy(update=changes))

    def _check_isolation(self, hardware_only: bool) -> None:
        if hardware_only and self.equipment.runtime.accelerator != "kvm":
            message = "this host can only emulate, and the sandbox requires hardware isolation"
            raise FailedPreconditionError(message, field="require_isolation")

    def _resolve(self, reference: str) -> tuple[str, Manifest]:
        tagged, _, digest = reference.partition("@")
        name, _, tag = tagged.partition(":")
        templates = self.equipment.assets.templates
        if name not in templates:
            message = f"there is no template {name}; this server has {', '.join(templates)}"
            raise NotFoundError(message, field="template")
        manifest = Manifest.read(templates[name])
        if tag not in ("", "latest") or not manifest.digest.startswith(digest):
            message = f"template {name} has no such release"
            raise FailedPreconditionError(message, reason="template_release_not_found")
        return name, manifest

    def _describe(self, mode: BootMode, digest: str) -> Boot:
        runtime = self.equipment.runtime
        return Boot(runtime.name, runtime.accelerator, mode, digest)

    async def _restore(self, vm: VmSpec, template: str) -> tuple[Machine, Agent]:
        base = await self.equipment.bases.get(template, vm.shape)
        try:
            await asyncio.to_thread(self._lay_out, vm.directory, template, vm.shape, base)
        except FileNotFoundError as error:
            raise VmError("the base snapshot was evicted") from error
        machine = await self.equipment.runtime.restore(vm)
        return machine, await self._initialise(machine, vm, self.settings.agent_timeout_seconds)

    async def _boot(self, vm: VmSpec) -> tuple[Machine, Agent]:
        machine = await self.equipment.runtime.boot(vm)
        return machine, await self._initialise(machine, vm, self.settings.boot_timeout_seconds)

    async def _initialise(self, machine: Machine, vm: VmSpec, seconds: float) -> Agent:
        # The gateway is told while the guest is still waking.
        plugging = asyncio.create_task(self.network.plug(vm.directory, machine.jail))
        try:
            async with bringing_up(machine, self.settings, seconds) as agent:
                authority = certificates.certificate_of(trust.authority_in(vm.directory))
                machine_id = vm.name.partition("_")[2].replace("-", "")
                await agent.initialise(machine_id, authority + self.extra_roots, self.settings)
                await plugging
        except BaseException as error:
            plugging.cancel()
            await asyncio.gather(plugging, return_exceptions=True)
            if isinstance(error, Exception):
                await self.network.unplug(vm.name)
            raise
        return agent

    def _lay_out(self, directory: Path, template: str, shape: Shape, base: Path | None) -> None:
        """The sandbox gets its own links, so that it outlives the images and base it came from."""
        files.remove_tree(directory)
        directory.mkdir(mode=0o700)
        link_files(self.equipment.assets.files(template), directory)
        if base:
            link_files({name: base / name for name in (MEMORY, DEVICES)}, directory)
            files.copy_sparse(base / DISK, directory / DISK)
        else:
            format_disk(directory / DISK, shape.disk_mib)
