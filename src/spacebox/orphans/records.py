"""Makes a sandbox's `sandbox.json` anew, from whatever else is known of it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.images.templates import Config
from spacebox.model.errors import FailedPreconditionError, SpaceboxError
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.spec import MIB, BootInfo, Shape
from spacebox.model.templates.builds import TemplateReference
from spacebox.node.host_assets import AssetBuilder, HostAssets
from spacebox.node.integrity import unrecorded
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.runtime import drivers


def rebuild(place: Path, row: Sandbox | None, paths: Paths, settings: Settings) -> Record:
    """A VM that still runs is kept, and so is saved memory."""
    if not (place / DISK).exists():
        raise FailedPreconditionError(f"{place} has no disk, so there is nothing to recover")
    has_vm = drivers.find(place) is not None
    with suppress(FailedPreconditionError):
        record = snapshot_format.Manifest.read(place / snapshot_format.SUSPENDED).record
        return record.model_copy(update={"state": "live" if has_vm else "suspended"})
    host = AssetBuilder(paths, settings).build()
    runtime, config = host.runtime, _config(host, row)
    disk_mib = (place / DISK).stat().st_size // MIB
    guessed = Shape(settings.default_vcpu, settings.default_memory_mib, disk_mib)
    record = Record(
        shape=replace(row.config.shape, disk_mib=disk_mib) if row else guessed,
        sealed_env=row.config.sealed_env if row else "",
        hardware_only=row.config.hardware_only if row else False,
        boot=(row and row.boot) or BootInfo(runtime.name, runtime.accelerator, "cold", ""),
        compatibility=runtime.compatibility,
        volumes=row.config.volumes if row else (),
        can_grow=True,  # If it can't, the guest's kernel says so.
        # A VM's memory can't be saved by a guess at its size.
        state="live" if has_vm and row else "stopped",
        **Record.fields_from(config),
    )
    return record.model_copy(update={"checksums": unrecorded.as_found(paths, place, record)})


def _config(host: HostAssets, row: Sandbox | None) -> Config:
    """Return its template's config if that is still here, or else one that runs as root."""
    if row:
        digest = row.boot.template_digest if row.boot else row.config.release
        for key in filter(None, (digest, TemplateReference.parse(row.config.template).name)):
            with suppress(SpaceboxError, ValidationError, OSError):
                return host.assets.manifest(key)
    return Config(user="root", env={})
