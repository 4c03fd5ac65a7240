"""Makes the built-in images that wait until they are needed, or that have been damaged."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.checksums import folders
from spacebox.host.checksums.verify import Checksums
from spacebox.host.setup import requirements
from spacebox.images.recipes import SYSTEM, Recipes
from spacebox.images.templates import IMAGE
from spacebox.model.errors import (
    BuildError,
    FailedPreconditionError,
    HostError,
    NotFoundError,
    SpaceboxError,
)
from spacebox.model.sandbox.spec import Shape
from spacebox.model.templates import built_in
from spacebox.model.templates.builds import is_stored
from spacebox.node.storage.base_snapshots import BaseSnapshots

log = structlog.get_logger()


@dataclass(frozen=True)
class BuiltIns:
    recipes: Recipes
    cache: ArtifactCache
    bases: BaseSnapshots
    shapes: dict[str, Shape]
    _jobs: dict[str, asyncio.Future[object]] = field(default_factory=dict)

    async def ensure(self, name: str) -> None:
        """The template, and the base snapshot of its default shape."""
        name = built_in.canonical(name)
        await self.ensure_image(name)
        if not await self.bases.is_ready(name, shape := self.shapes[name]):
            await self._shared(f"{name} snapshot", lambda: self.bases.ensure(name, shape))

    async def ensure_system(self) -> Checksums:
        """Verify the system image, and return the checksums of the files that the runtime needs."""
        checksums = await self._verified(SYSTEM, self.bases.assets.system)
        return {name: checksums[name] for name in self.bases.runtime.layout.system}

    async def ensure_image(self, name: str) -> Checksums:
        """Verify all that a template's guests boot from, and rebuild damaged built-in images."""
        name, assets = built_in.canonical(name), self.bases.assets
        if name in built_in.ON_DEMAND:
            folder = self.cache.directory / self.recipes.keys[name]
        elif found := assets.template(name):
            folder = found
        else:
            raise NotFoundError("the template has been deleted", field="template")
        image = await (_release(folder) if is_stored(name) else self._verified(name, folder))
        return await self.ensure_system() | {IMAGE: image[IMAGE]}

    async def _verified(self, name: str, folder: Path) -> Checksums:
        try:
            if folder.is_dir():
                return await folders.verified(folder)
        except folders.DamagedError as error:
            log.warning("an image is damaged, and is built again", path=str(folder), why=str(error))
        await self._shared(name, lambda: asyncio.to_thread(self._build, name))
        try:
            return await folders.verified(folder)
        except folders.DamagedError as error:
            message = (
                f"the image {name} is damaged, though just built: {error}. Check the host's disk"
            )
            raise BuildError(message) from None

    async def _shared(self, key: str, work: Callable[[], Awaitable[object]]) -> None:
        """One job for all who wait, which goes on if they leave."""

        def forget(job: asyncio.Future[object]) -> None:
            del self._jobs[key]
            if not job.cancelled() and (error := job.exception()):
                log.warning("a built-in template could not be made", what=key, why=str(error))

        if key not in self._jobs:
            self._jobs[key] = asyncio.ensure_future(work())
            self._jobs[key].add_done_callback(forget)
        await asyncio.shield(self._jobs[key])

    def _build(self, name: str) -> None:
        recipes, on_demand = self.recipes, name in built_in.ON_DEMAND
        try:
            if on_demand:
                cached = recipes.cache.find(recipes.keys[name])
                if cached is None or folders.faults(cached):
                    _check_host()
            recipes.get(self.cache, name)
        except (SpaceboxError, OSError) as error:
            what = f"the template {name}" if on_demand else f"the image {name} is damaged, and"
            setup = f"spacebox setup --with {name}" if on_demand else "spacebox setup"
            raise BuildError(
                f"{what} could not be built: {error}\n"
                f"Once that is put right, try again or run `{setup}`."
            ) from error


async def _release(folder: Path) -> Checksums:
    try:
        return await folders.verified(folder)
    except folders.DamagedError as error:
        log.error("a release is damaged", path=str(folder), why=str(error))
        raise FailedPreconditionError(
            f"the template's release {folder.name} is damaged: {error}. Build the template again",
            reason="image_damaged",
        ) from None


def _check_host() -> None:
    if missing := requirements.missing_to_build():
        raise HostError(f"this host lacks {', '.join(missing)}")
    if fix := requirements.subordinate_ids_fix():
        raise HostError(f"this user lacks subordinate ids to build an image with; fix: {fix}")
