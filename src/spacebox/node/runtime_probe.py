"""Chooses the runtime. KVM can open, create VMs and still not run a kernel, so we try it."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.host.processes import boot_id
from spacebox.images.assets import Assets, BuildProgress
from spacebox.model.sandbox.spec import Shape
from spacebox.node.sandbox.bring_up import ScratchGuests
from spacebox.runtime.base import Runtime, VmError
from spacebox.runtime.select import Drivers

_SHAPE = Shape(vcpu=1, memory_mib=256, disk_mib=64)
_PROBLEM = "problem"
_UNFILTERED = "unfiltered"
_VERDICTS_KEPT = 16
# As QEMU and Firecracker say it.
_REFUSED = re.compile(r"kvm.*(permission denied|operation not permitted)", re.IGNORECASE)


class _NotPermittedError(Exception):
    """No verdict: that can be put right at any moment, and says nothing of KVM itself."""


@dataclass(frozen=True)
class Choice:
    runtime: Runtime
    # Why each better runtime was passed over.
    notes: list[str]
    # Seen in the trial: debug and glibc builds of Firecracker have no seccomp filter of their own.
    unfiltered: bool = False


def choose(
    drivers: Drivers,
    assets: Assets,
    bench: ScratchGuests,
    verdicts: ArtifactCache,
    progress: BuildProgress,
    verify_images: Callable[[], None] = lambda: None,
) -> Choice:
    notes: list[str] = []
    for runtime in drivers.accelerated(notes):
        try:
            verdict = _verdict(runtime, assets, bench, verdicts, progress, verify_images)
        except _NotPermittedError as error:
            notes.append(f"KVM is not permitted to {runtime.name} in its jail: {error}")
            continue
        if (verdict / _PROBLEM).exists():
            problem = (verdict / _PROBLEM).read_text()
            notes.append(f"a trial boot of {runtime.name} on KVM failed: {problem}")
        else:
            return Choice(runtime, notes, (verdict / _UNFILTERED).exists())
    return Choice(drivers.emulated(notes), notes)


def _verdict(
    runtime: Runtime,
    assets: Assets,
    bench: ScratchGuests,
    verdicts: ArtifactCache,
    progress: BuildProgress,
    verify_images: Callable[[], None],
) -> Path:
    """A folder with a file for each finding. It is kept until the host reboots."""
    seconds = bench.settings.trial_boot_timeout_seconds

    async def trial(folder: Path) -> None:
        try:
            async with bench.guest(runtime, assets.files("seed"), _SHAPE, seconds) as (machine, _):
                if not machine.jail.program_filters_itself():
                    (folder / _UNFILTERED).touch()
        except VmError as error:
            if refused := _REFUSED.search(error.message):
                raise _NotPermittedError(refused[0]) from error
            (folder / _PROBLEM).write_text(error.message)

    def record(folder: Path) -> None:
        verify_images()  # Or KVM would be blamed for their damage.
        progress("KVM", f"trial boot of {runtime.name}, for at most {seconds:g} s")
        asyncio.run(trial(folder))

    key = cache_key(runtime.name, list(runtime.fingerprint), boot_id(), seconds)
    verdict = verdicts.get(key, record)
    verdicts.keep_newest(_VERDICTS_KEPT)
    return verdict
