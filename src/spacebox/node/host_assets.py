"""All that a host needs before its first sandbox: images, a runtime and base snapshots."""

import asyncio
import platform
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host.arch import ARCHES, Arch
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.checksums import checksum_cache
from spacebox.host.isolation import cgroups, netns
from spacebox.host.isolation.jail import Jailer
from spacebox.images.assets import Assets
from spacebox.images.debian import Debian, default_suite
from spacebox.images.kernel import OwnKernel
from spacebox.images.oci.convert import Converter
from spacebox.images.recipes import REQUIRED, SYSTEM, BuildProgress, Recipes
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import Shape
from spacebox.model.templates import built_in
from spacebox.node.builds.built_ins import BuiltIns
from spacebox.node.sandbox.scratch import ScratchGuests
from spacebox.node.storage.base_snapshots import BaseSnapshots
from spacebox.runtime.base import Instance, Runtime
from spacebox.runtime.select import Candidates, Trials

# Each new agent brings a new system image, and each new interpreter or own kernel one more.
_CACHED_VERSIONS = {f"{SYSTEM}-": 4, f"{built_in.CODE_INTERPRETER}-": 2, "kernel-": 4}


def host_arch() -> Arch:
    if (machine := platform.machine()) not in ARCHES:
        raise HostError(f"spacebox serves on x86_64 and aarch64, and this host is {machine}")
    return ARCHES[machine]


@dataclass(frozen=True)
class HostAssets:
    arch: Arch
    assets: Assets
    runtime: Runtime
    runtime_notes: list[str]
    runtime_unfiltered: bool
    bases: BaseSnapshots
    built_ins: BuiltIns
    jailer: Jailer
    # Why guests have no network here, and the fix.
    network_obstacle: tuple[str, str] | None


@dataclass(frozen=True)
class AssetBuilder:
    """Builds the assets in the cache, and links them into the home."""

    paths: Paths
    settings: Settings
    progress: BuildProgress = lambda _asset, _step: None

    @property
    def images(self) -> ArtifactCache:
        return ArtifactCache(self.paths.home / "images", ArtifactCache(self.paths.cache / "images"))

    @property
    def trial_results(self) -> ArtifactCache:
        return ArtifactCache(self.paths.cache / "trials")

    @property
    def scratch(self) -> ScratchGuests:
        return ScratchGuests(self.paths.cache / "workbench", self.settings)

    @cached_property
    def recipes(self) -> Recipes:
        settings, own_kernel = self.settings, None
        if image := settings.guest_kernel:
            modules = settings.guest_kernel_modules
            own_kernel = OwnKernel(Path(image), Path(modules) if modules else None)
        debian = Debian(settings.debian_suite or default_suite(), host_arch())
        cache = ArtifactCache(self.paths.cache / "images")
        return Recipes(debian, cache, self._flatten, self.progress, own_kernel)

    def _flatten(self, base: Path, layers: list[Path], work: Path, target: Path) -> None:
        converter = Converter(self.runtimes.jailer, host_arch(), self.settings)
        asyncio.run(converter.flatten(base, layers, work, target))

    @cached_property
    def network_obstacle(self) -> tuple[str, str] | None:
        return netns.obstacle()

    @property
    def runtimes(self) -> Candidates:
        jailer = Jailer(cgroups.discover(), self.settings.jail_uid_base)
        downloads = ArtifactCache(
            self.paths.home / "programs", ArtifactCache(self.paths.cache / "programs")
        )
        return Candidates(
            arch=host_arch(),
            jailer=jailer,
            settings=self.settings,
            downloads=downloads,
            network=not self.network_obstacle,
        )

    def build(self) -> HostAssets:
        """Blocks: for minutes on a new host, for milliseconds afterwards."""
        self.paths.make_home()
        asyncio.run(self.scratch.sweep())
        arch = host_arch()
        recipes, settings = self.recipes, self.settings
        assets = replace(
            recipes.assets(self.images),
            releases=ArtifactCache(self.paths.templates),
            pulled=ArtifactCache(self.paths.pulled_images),
        )
        runtimes = self.runtimes
        choice = runtimes.choose(self._trials(assets))
        base_cache = ArtifactCache(self.paths.bases, ArtifactCache(self.paths.cache / "bases"))
        bases = BaseSnapshots(base_cache, choice.runtime, assets, self.scratch)
        shapes = built_in.default_shapes(settings.default_shape, settings.max_shape)
        return HostAssets(
            arch=arch,
            assets=assets,
            runtime=choice.runtime,
            runtime_notes=choice.notes,
            runtime_unfiltered=choice.unfiltered,
            bases=bases,
            built_ins=BuiltIns(recipes, self.images, bases, shapes),
            jailer=runtimes.jailer,
            network_obstacle=self.network_obstacle,
        )

    def _trials(self, assets: Assets) -> Trials:
        @asynccontextmanager
        async def boot(runtime: Runtime, shape: Shape, seconds: float) -> AsyncIterator[Instance]:
            image = assets.image(built_in.SEED)
            async with self.scratch.guest(runtime, assets.system, image, shape, seconds) as (
                instance,
                _,
            ):
                yield instance

        return Trials(
            results=self.trial_results,
            boot=boot,
            seconds=self.settings.trial_boot_timeout_seconds,
            verify_images=self._verify_images,
            progress=self.progress,
        )

    def _verify_images(self) -> None:
        for name in REQUIRED:
            self.recipes.get(self.images, name)

    def drop_old_images(self, current: Assets) -> None:
        """Remove images that are not current. Sandboxes have their own links. Only a server may."""
        self.images.remove(set(self.images.folders()) - set(current.folders))
        cached = ArtifactCache(self.paths.cache / "images")
        for prefix, kept in _CACHED_VERSIONS.items():
            versions = [folder for folder in cached.folders() if folder.name.startswith(prefix)]
            cached.remove(versions[:-kept])
        checksum_cache.prune()
