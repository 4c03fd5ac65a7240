"""Where a stage starts: a template, a registry's image, an archive, or nothing."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

from spacebox.host import files
from spacebox.images.cache import key_of
from spacebox.images.oci.config import ImageConfig
from spacebox.images.plan import ROOT
from spacebox.images.templates import IMAGE, SEED_HOME, Config, Manifest
from spacebox.model.errors import NotFoundError
from spacebox.model.templates import references
from spacebox.model.templates.recipe import Origin
from spacebox.node.builds.pulls import Puller
from spacebox.node.builds.workspace import Root, Workspace

Start = tuple[Root, Config]


@dataclass(frozen=True)
class Origins:
    workspace: Workspace
    puller: Puller

    async def get(self, origin: Origin) -> Start:
        workspace = self.workspace
        if origin.from_template:
            await self.workspace.host.built_ins.ensure_image(origin.from_template.base)
            return self._template(origin.from_template.base)
        if origin.from_image:
            reference = references.parse(origin.from_image.reference)
            login = workspace.spec.logins.get(reference.registry)
            # Asked every time: the tag may have moved, or the login may no longer be good.
            digest = await self.puller.resolve(reference, login, workspace.scratch())
            return await self._image(
                key_of("pulled", digest),
                lambda to: self.puller.pull(
                    reference, digest, login, workspace.scratch(), to, workspace.say
                ),
            )
        if origin.from_archive:
            archive = await workspace.blob(origin.from_archive.blob_sha256)
            return await self._image(
                key_of("unpacked", archive.name),
                lambda to: workspace.converter.from_archive(archive, workspace.scratch(), to),
            )
        return Root("scratch", None), Config(user=ROOT, env={}, workdir="/")

    def _template(self, key: str) -> Start:
        if (folder := self.workspace.host.assets.template(key)) is None:
            raise NotFoundError("that template has been deleted")
        manifest = Manifest.read(folder)
        files.link_or_copy(folder / IMAGE, image := self.workspace.scratch() / IMAGE)
        config = Config(**{each.name: getattr(manifest, each.name) for each in fields(Config)})
        return Root(manifest.digest, image), replace(config, workdir=config.workdir or SEED_HOME)

    async def _image(self, key: str, make: Callable[[Path], Awaitable[ImageConfig]]) -> Start:
        if (note := await self.workspace.recall(key)) is None:
            image = await make(target := self.workspace.directory / key)
            config = vars(image) | {"user": image.user or ROOT, "workdir": image.workdir or "/"}
            note = await self.workspace.keep(key, target, config=config)
        self.workspace.cache.remember(key_of("image", note["digest"]), note["digest"])
        return Root(note["digest"], self.workspace.file(note)), Config(**note["config"])
