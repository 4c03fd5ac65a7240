"""Chooses the best runtime that works on this host.

KVM can open and create VMs and still fail to run a kernel, so each candidate gets a trial boot.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from spacebox.config.settings import Settings
from spacebox.host.arch import Arch
from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.host.isolation.jail import Jailer
from spacebox.host.processes import boot_id
from spacebox.host.setup import kvm
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import Shape
from spacebox.runtime.base import Instance, InstanceError, Runtime
from spacebox.runtime.microvm import firecracker, firecracker_binary, qemu, vm

EMULATION_WARNING = (
    "They run about ten times slower, and QEMU's emulator is no security boundary: only its jail "
    "stands between a guest and this host."
)

_TRIAL_SHAPE = Shape(vcpu=1, memory_mib=256, disk_mib=64)
_TRIALS_KEPT = 16
# The files that a trial's result may hold.
_PROBLEM, _UNFILTERED = "problem", "unfiltered"
# Matches the wording of both QEMU and Firecracker.
_KVM_DENIED = re.compile(r"kvm.*(permission denied|operation not permitted)", re.IGNORECASE)


class _NotPermittedError(Exception):
    """A trial could not open KVM. This is not cached, since permissions can be fixed any time."""


@dataclass(frozen=True)
class Choice:
    runtime: Runtime
    # Why each better runtime was skipped.
    notes: list[str]
    # Debug and glibc builds of Firecracker have no seccomp filter of their own.
    unfiltered: bool = False


@dataclass(frozen=True, kw_only=True)
class Trials:
    """Runs trial boots, and caches their results until the host reboots."""

    results: ArtifactCache
    # Boots a throwaway instance, and yields it once its agent answers within the given seconds.
    boot: Callable[[Runtime, Shape, float], AbstractAsyncContextManager[Instance]]
    seconds: float
    verify_images: Callable[[], None]
    progress: Callable[[str, str], None]

    def result(self, runtime: Runtime) -> Path:
        def run(folder: Path) -> None:
            self.verify_images()  # Otherwise KVM would be blamed for a damaged image.
            self.progress("KVM", f"trial boot of {runtime.name}, for at most {self.seconds:g} s")
            asyncio.run(self._run(runtime, folder))

        key = cache_key(runtime.name, list(runtime.fingerprint), boot_id(), self.seconds)
        folder = self.results.get(key, run)
        self.results.keep_newest(_TRIALS_KEPT)
        return folder

    async def _run(self, runtime: Runtime, folder: Path) -> None:
        try:
            async with self.boot(runtime, _TRIAL_SHAPE, self.seconds) as instance:
                if not instance.has_own_seccomp_filter():
                    (folder / _UNFILTERED).touch()
        except InstanceError as error:
            if denied := _KVM_DENIED.search(error.message):
                raise _NotPermittedError(denied[0]) from error
            (folder / _PROBLEM).write_text(error.message)


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The runtimes that this host might use."""

    arch: Arch
    jailer: Jailer
    settings: Settings
    downloads: ArtifactCache
    # Whether guests get a network card.
    network: bool

    def choose(self, trials: Trials) -> Choice:
        notes: list[str] = []
        for runtime in self._accelerated(notes):
            try:
                result = trials.result(runtime)
            except _NotPermittedError as error:
                notes.append(f"KVM is not permitted to {runtime.name} in its jail: {error}")
                continue
            if not (result / _PROBLEM).exists():
                return Choice(runtime, notes, unfiltered=(result / _UNFILTERED).exists())
            problem = (result / _PROBLEM).read_text()
            notes.append(f"a trial boot of {runtime.name} on KVM failed: {problem}")
        return Choice(self._emulated(notes), notes)

    @property
    def probing_settings(self) -> Settings:
        """Settings that allow an installed runtime to show whether KVM works."""
        if self.settings.runtime == firecracker.NAME:  # It may not have been downloaded yet.
            return self.settings.model_copy(update={"runtime": "auto"})
        return self.settings

    def download_better(self, current: Runtime, progress: Callable[[str], None]) -> str | None:
        """Fetch Firecracker if it is missing, and `current` shows that KVM works.

        If that fails, returns a warning, or raises HostError if the settings insist on it.
        """
        wanted = current.capabilities.hardware_isolation and self.settings.runtime != qemu.NAME
        try:
            if wanted and not self._firecracker([]):
                progress(f"downloading Firecracker {firecracker_binary.RELEASE}")
                firecracker_binary.download(self.arch, self.settings, self.downloads)
        except HostError as error:
            if self.settings.runtime == firecracker.NAME:
                raise
            return f"{error.message}; carrying on with {current.name} on KVM"
        return None

    def _accelerated(self, notes: list[str]) -> Iterator[Runtime]:
        """Yield the runtimes that are worth a trial, best first. Note why any other is not."""
        settings = self.settings
        if settings.accelerator == "tcg":
            notes.append("the setting `accelerator` asks for emulation")
        elif not vm.KVM.exists():
            notes.append(f"{vm.KVM} does not exist")
        elif obstacle := kvm.obstacle(vm.KVM):
            notes.append("KVM is not permitted: {} (fix: {})".format(*obstacle))
        else:
            if settings.runtime != qemu.NAME and (binary := self._firecracker(notes)):
                yield firecracker.Firecracker(
                    binary, self.arch, self.jailer, settings, network=self.network
                )
            if settings.runtime != firecracker.NAME:
                yield qemu.Qemu(self.arch, "kvm", self.jailer, settings, network=self.network)

    def _emulated(self, notes: list[str]) -> Runtime:
        for name, value in (("accelerator", "kvm"), ("runtime", firecracker.NAME)):
            if getattr(self.settings, name) == value:
                raise HostError(f"the setting `{name}` asks for {value}, but {'; '.join(notes)}")
        return qemu.Qemu(self.arch, "tcg", self.jailer, self.settings, network=self.network)

    def _firecracker(self, notes: list[str]) -> firecracker_binary.Binary | None:
        return firecracker_binary.find(self.arch, self.settings, self.downloads, notes)


def download_all(
    arch: Arch, settings: Settings, downloads: ArtifactCache, progress: Callable[[str], None]
) -> None:
    """Fill a cache for other hosts, where KVM may work even if it does not here."""
    if settings.runtime != qemu.NAME and not settings.firecracker:
        progress(f"fetching Firecracker {firecracker_binary.RELEASE}")
        try:
            firecracker_binary.download(arch, settings, downloads)
        except HostError as error:
            raise HostError(f"{error.message}; SPACEBOX_RUNTIME=qemu leaves it out") from error
