"""Builds a recipe's stages, step by step, using the cache where it can."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from spacebox.images.actions import Action, Gather, Place, Run, places_in
from spacebox.images.cache import Note, key_of
from spacebox.images.plan import Plan, Planner
from spacebox.images.templates import Config
from spacebox.model.errors import BuildError, SpaceboxError
from spacebox.node.builds.guest import BuildGuest, booted
from spacebox.node.builds.mounts import StepMounts
from spacebox.node.builds.origins import Origins
from spacebox.node.builds.workspace import Root, Workspace


async def build(workspace: Workspace, origins: Origins) -> tuple[Root, Config]:
    """Plan every stage first, so that a mistake in the last step is found at once."""
    recipe, arch = workspace.spec.recipe, workspace.host.arch
    plans: list[Plan] = []
    starts: list[Root | int] = []
    for stage in recipe.all_stages:
        args: dict[str, str] = {}
        start: Root | int
        if parent := stage.origin.from_stage:
            start, config, args = parent.index, plans[parent.index].config, plans[parent.index].args
        else:
            workspace.say(f"==> {(label := stage.label or 'the origin')}")
            with _during(label):
                start, config = await origins.get(stage.origin)
        starts.append(start)
        planner = Planner(config, args, arch, recipe.syntax)
        plans.append(await asyncio.to_thread(planner.plan, stage.steps))

    wanted = {
        place.gather: label
        for plan in plans
        for label, action in plan.actions
        for place in places_in(action)
        if place.gather
    }
    ends: list[Root] = []
    gathered: dict[Gather, Note] = {}
    for index, (start, plan) in enumerate(zip(starts, plans, strict=True)):
        async with AsyncExitStack() as stack:
            run = _Stage(workspace, stack, ends[start] if isinstance(start, int) else start)
            for label, action in plan.actions:
                with _during(label):
                    await run.perform(label, _with_content(action, gathered))
            with _during("saving the cache mounts"):
                await run.save_caches()
            for gather in (each for each in wanted if each.stage == index):
                with _during(wanted[gather]):
                    gathered[gather] = await run.gather(gather)
        ends.append(run.root)
    return ends[-1], plans[-1].config


class _Stage:
    """One stage of a build. Its guest boots at the first step that is not cached."""

    def __init__(self, workspace: Workspace, stack: AsyncExitStack, root: Root) -> None:
        self.root = root
        self._workspace = workspace
        self._stack = stack
        self._guest: BuildGuest | None = None
        self._mounts = StepMounts(workspace)

    async def perform(self, label: str, action: Action) -> None:
        workspace, key = self._workspace, key_of("step", self.root.key, asdict(action))
        must_run = self._guest or (isinstance(action, Run) and not action.cacheable)
        note = None if must_run else await workspace.recall(key)
        workspace.say(f"==> {label}" + (" (cached)" if note else ""))
        if note is None:
            guest = await self._booted()
            if isinstance(action, Run):
                await self._run(guest, action)
            else:
                await guest.place(action)
            note = workspace.cache.remember(
                key, await workspace.cache.receive(guest.layer(), workspace.directory)
            )
        self.root = self.root.under(workspace.file(note))

    async def gather(self, gather: Gather) -> Note:
        workspace = self._workspace
        key = key_of("gather", self.root.key, gather.sources, gather.parents, gather.exclude)
        if note := await workspace.recall(key):
            return note
        single_file, archive = await (await self._booted()).gather(gather)
        digest = await workspace.cache.receive(archive, workspace.directory)
        return workspace.cache.remember(key, digest, single_file=single_file)

    async def save_caches(self) -> None:
        if self._guest:
            await self._mounts.save_caches(self._guest)

    async def _run(self, guest: BuildGuest, run: Run) -> None:
        secret_env = await self._mounts.attach(guest, run.mounts)
        command = replace(run.command, env=run.command.env | secret_env)
        failure = await guest.run(command, offline=run.offline)
        await self._mounts.detach(guest)
        if failure:
            await self.save_caches()  # The next attempt need not download it all again.
            raise BuildError(failure)

    async def _booted(self) -> BuildGuest:
        if self._guest is None:
            root = self.root
            image: Path = (
                root.base if root.base and not root.layers else await self._workspace.image(root)
            )
            self._guest = await self._stack.enter_async_context(booted(self._workspace, image))
        return self._guest


def _with_content(action: Action, gathered: dict[Gather, Note]) -> Action:
    """Replace the paths of earlier stages with the archives that were made of them."""

    def filled(place: Place) -> Place:
        if place.gather is None:
            return place
        note = gathered[place.gather]
        return replace(place, gather=None, archive=note["digest"], single_file=note["single_file"])

    if isinstance(action, Place):
        return filled(action)
    mounts = (replace(m, content=filled(m.content)) if m.content else m for m in action.mounts)
    return replace(action, mounts=tuple(mounts))


@contextmanager
def _during(label: str) -> Iterator[None]:
    try:
        yield
    except SpaceboxError as error:
        raise BuildError(f"{label}: {error.message}") from error
