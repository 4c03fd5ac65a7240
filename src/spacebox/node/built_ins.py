"""Makes the built-in templates that wait until they are needed."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from spacebox.host import requirements
from spacebox.host.shelf import Shelf
from spacebox.images.assets import Recipes
from spacebox.images.oci.convert import Converter
from spacebox.model import built_in
from spacebox.model.errors import BuildError, HostError, SpaceboxError
from spacebox.model.values import Shape
from spacebox.node.bases import Bases

log = structlog.get_logger()


@dataclass(frozen=True)
class BuiltIns:
    recipes: Recipes
    shelf: Shelf
    converter: Converter
    bases: Bases
    shapes: dict[str, Shape]
    _jobs: dict[str, asyncio.Future[object]] = field(default_factory=dict)

    async def ensure(self, name: str) -> None:
        """The template, and the base snapshot of its default shape."""
        name = built_in.canonical(name)
        await self.ensure_image(name)
        if not self.bases.exists(name, shape := self.shapes[name]):
            await self._shared(f"{name} snapshot", lambda: self.bases.get(name, shape))

    async def ensure_image(self, name: str) -> None:
        """Does nothing for any other template."""
        name = built_in.canonical(name)
        if name in built_in.ON_DEMAND and not self.shelf.holds(self.recipes.on_demand_keys[name]):
            await self._shared(name, lambda: asyncio.to_thread(self._build, name))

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
        try:
            if self.shelf.find(self.recipes.on_demand_keys[name]) is None:
                _check_host()
            self.recipes.on_demand(self.shelf, name, self._flatten)
        except (SpaceboxError, OSError) as error:
            raise BuildError(
                f"the template {name} could not be built: {error}\n"
                f"Once that is put right, try again or run `spacebox setup --with {name}`."
            ) from error

    def _flatten(self, base: Path, layers: list[Path], work: Path, target: Path) -> None:
        asyncio.run(self.converter.flatten(base, layers, work, target))


def _check_host() -> None:
    if missing := requirements.missing_to_build():
        raise HostError(f"this host lacks {', '.join(missing)}")
    if fix := requirements.subordinate_ids_fix():
        raise HostError(f"this user lacks subordinate ids to build an image with; fix: {fix}")
