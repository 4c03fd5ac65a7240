"""The runtimes that a host might have, best first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spacebox.config.settings import Settings
from spacebox.host.arch import Arch
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.isolation.jail import Jail, Jailer
from spacebox.host.setup import kvm
from spacebox.model.errors import HostError
from spacebox.runtime.base import Machine, Runtime
from spacebox.runtime.microvm import firecracker, firecracker_binary, launch, qemu

_MACHINES: dict[str, Callable[[Jail], Machine]] = {
    firecracker.NAME: firecracker.FirecrackerMachine,
    qemu.NAME: qemu.QemuMachine,
}


def adopt(runtime_name: str, jail: Jail) -> Machine:
    """The VM that an earlier server started, perhaps with another runtime than ours."""
    return _MACHINES[runtime_name](jail)


@dataclass(frozen=True)
class Drivers:
    arch: Arch
    jailer: Jailer
    settings: Settings
    downloads: ArtifactCache
    # Whether guests get a network card.
    network: bool

    def accelerated(self, notes: list[str]) -> Iterator[Runtime]:
        """Those that are worth a trial boot. `notes` gets the reason for each that is not."""
        settings = self.settings
        if settings.accelerator == "tcg":
            notes.append("the setting `accelerator` asks for emulation")
        elif not launch.KVM.exists():
            notes.append(f"{launch.KVM} does not exist")
        elif refusal := kvm.obstacle(launch.KVM):
            notes.append("KVM is not permitted: {} (fix: {})".format(*refusal))
        else:
            if settings.runtime != qemu.NAME and (binary := self._firecracker(notes)):
                yield firecracker.Firecracker(
                    binary, self.arch, self.jailer, settings, network=self.network
                )
            if settings.runtime != firecracker.NAME:
                yield qemu.Qemu(self.arch, "kvm", self.jailer, settings, network=self.network)

    def emulated(self, notes: list[str]) -> Runtime:
        for name, value in (("accelerator", "kvm"), ("runtime", firecracker.NAME)):
            if getattr(self.settings, name) == value:
                raise HostError(f"the setting `{name}` asks for {value}, but {'; '.join(notes)}")
        return qemu.Qemu(self.arch, "tcg", self.jailer, self.settings, network=self.network)

    def download_better(self, current: Runtime, progress: Callable[[str], None]) -> None:
        """Fetch Firecracker if it is missing, and `current` shows that KVM works."""
        wanted = current.accelerator == "kvm" and self.settings.runtime != qemu.NAME
        if wanted and not self._firecracker([]):
            progress(f"downloading Firecracker {firecracker_binary.RELEASE}")
            firecracker_binary.download(self.arch, self.settings, self.downloads)

    def _firecracker(self, notes: list[str]) -> firecracker_binary.Binary | None:
        return firecracker_binary.find(self.arch, self.settings, self.downloads, notes)
