"""Pulls and builds a project's images once, into a template that its sandboxes start from.

So a task's own sandbox needs no network to get them.
"""

import asyncio
import tarfile
import tempfile
from dataclasses import dataclass
from typing import IO, Any

import anyio

from spacebox.client.results import TemplateInfo
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.client.templates import AsyncTemplate
from spacebox.integrations.evals.compose.project import Project, Service
from spacebox.integrations.evals.containers import ROOT, Command, run
from spacebox.integrations.evals.dockerfiles import Build
from spacebox.model.errors import BuildError
from spacebox.model.templates.built_in import DOCKER

_WORK = "/var/tmp/build"
_LOG_TAIL = 4000


@dataclass(frozen=True)
class Image:
    name: str
    platform: str | None
    # None for one that is pulled.
    build: Build | None


def image_name(service: Service, project: Project) -> str:
    """A build with no `image` is numbered, so that renaming a service rebuilds nothing."""
    if service.build is None or "image" in service.fields:
        return service.image
    builds = list(dict.fromkeys(each.build for each in project.services if each.build))
    return f"spacebox-build-{builds.index(service.build)}"


@dataclass(frozen=True)
class Images:
    # In the order of the file, since one may be built FROM another.
    images: tuple[Image, ...]

    @classmethod
    def of(cls, project: Project) -> "Images":
        used = [
            Image(image_name(each, project), each.fields.get("platform"), each.build)
            for each in project.services
        ]
        built = {each.name: each for each in used if each.build}
        pulled = {each.name: each for each in used if each.name not in built}
        return cls((*(pulled[name] for name in sorted(pulled)), *built.values()))

    def content(self, existing: list[TemplateInfo]) -> object:
        return DOCKER, [(i.name, i.platform, i.build and i.build.digest()) for i in self.images]

    async def make_template(self, name: str, **options: Any) -> None:
        """`options` are for the sandbox that does the work."""
        box = await AsyncSandbox.create(DOCKER, ephemeral=True, **options)
        try:
            for image in self.images:
                await (_build(box, image, image.build) if image.build else _pull(box, image))
            if any(image.build for image in self.images):
                await _docker(box, "emptying the build cache", "builder", "prune", "--all", "-f")
            await AsyncTemplate.commit(name, await box.checkpoint(temporary=True))
        finally:
            with anyio.CancelScope(shield=True):
                await box.delete()


async def _pull(box: AsyncSandbox, image: Image) -> None:
    await _docker(box, f"pulling {image.name}", "pull", *_platform(image), "--", image.name)


async def _build(box: AsyncSandbox, image: Image, build: Build) -> None:
    with tempfile.TemporaryFile() as tar:
        await asyncio.to_thread(_pack, build, tar)
        await box.files.mkdir(f"{_WORK}/context", user=ROOT)
        (await box.run(["tar", "-xC", _WORK], stdin=tar, user=ROOT)).check()
    flags = [f"--build-arg={name}={value}" for name, value in build.args] + _platform(image)
    flags += [f"--target={build.target}"] if build.target else []
    flags += ["--progress=plain", f"--tag={image.name}", f"--file={_WORK}/Dockerfile"]
    await _docker(box, f"building {build.dockerfile}", "build", *flags, f"{_WORK}/context")
    await box.files.remove(_WORK, recursive=True, user=ROOT)


def _pack(build: Build, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.add(build.dockerfile.resolve(), "Dockerfile")
        # What is ignored has been left out already. An empty file overrides the context's own.
        tar.addfile(tarfile.TarInfo("Dockerfile.dockerignore"))
        for name, path in build.files().items():
            tar.add(path, f"context/{name}", recursive=False)
    file.seek(0)


def _platform(image: Image) -> list[str]:
    return [f"--platform={image.platform}"] if image.platform else []


async def _docker(box: AsyncSandbox, doing: str, *arguments: str) -> None:
    command = Command(argv=["docker", *arguments], output_limit=_LOG_TAIL)
    if (outcome := await run(box, command, cwd=None, user=ROOT)).exit_code != 0:
        hosts = await denied_hosts(box)
        hint = f"\nIt was denied {', '.join(hosts)}; add that to build_allow." if hosts else ""
        raise BuildError(f"{doing} failed:\n{outcome.stderr.strip()}{hint}")


async def denied_hosts(box: AsyncSandbox) -> list[str]:
    """The values for `allow` that would lift the sandbox's denials."""
    destinations = (await box.network.summary()).destinations
    return sorted({each.allow for each in destinations if each.allow})
