"""Where a stage starts: a template, a registry's image, an archive, a snapshot, or nothing."""

import asyncio
from dataclasses import dataclass, fields, replace
from pathlib import Path

from spacebox.guest.net import trust_paths
from spacebox.host import files
from spacebox.host.checksums import folders, verify
from spacebox.images.cache import key_of
from spacebox.images.templates import IMAGE, ROOT, SEED_HOME, Config, Manifest
from spacebox.model.errors import NotFoundError
from spacebox.model.templates import references
from spacebox.model.templates.recipe import Origin
from spacebox.model.templates.references import ImagePull
from spacebox.node.builds import guest
from spacebox.node.builds.workspace import Root, Workspace
from spacebox.node.integrity import links
from spacebox.node.pulls.puller import Puller
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.node.storage.snapshots import Snapshots

Start = tuple[Root, Config]


@dataclass(frozen=True)
class Origins:
    workspace: Workspace
    puller: Puller
    # The home's directory of snapshots.
    snapshots: Path

    async def get(self, origin: Origin) -> Start:
        if origin.from_template:
            await self.workspace.host.built_ins.ensure_image(origin.from_template.base)
            manifest, image = self._link(origin.from_template.base)
            return Root(manifest.digest, image), _config_of(manifest)
        if origin.from_image:
            return await self._pulled(references.parse(origin.from_image.reference))
        if origin.from_archive:
            return await self._unpacked(await self.workspace.blob(origin.from_archive.blob_sha256))
        if snapshot := origin.from_snapshot:
            return await self._committed(Snapshots.folder_in(self.snapshots, snapshot.id))
        return Root("scratch", None), Config(user=ROOT, env={}, workdir="/")

    def _link(self, key: str) -> tuple[Manifest, Path]:
        if (folder := self.workspace.host.assets.template(key)) is None:
            raise NotFoundError("that template has been deleted")
        files.link_or_copy(folder / IMAGE, image := self.workspace.scratch() / IMAGE)
        return Manifest.read(folder), image

    async def _pulled(self, reference: references.ImageReference) -> Start:
        spec = self.workspace.spec
        login = spec.logins.get(reference.registry)
        # Asked every time: the tag may have moved, or the login may no longer be good.
        pull = ImagePull(
            spec.owner, str(reference), login, always_check=True, quota_mib=spec.quota_mib
        )
        async with self.puller.image(pull, self.workspace.say) as (key, pulled):
            if pulled.warning:
                self.workspace.say(f"warning: {pulled.warning}")
            manifest, image = self._link(key)
            checksums = await folders.verified(self.puller.cache.images.directory / key)
        return Root(checksums[IMAGE], image), _config_of(manifest)

    async def _unpacked(self, archive: Path) -> Start:
        workspace, key = self.workspace, key_of("archive", archive.name)
        if (note := await workspace.recall(key)) is None:
            target = workspace.directory / key
            image = await workspace.converter.from_archive(archive, workspace.scratch(), target)
            note = await workspace.keep(key, target, config=vars(Config.of_image(image)))
        workspace.cache.remember(key_of("image", note["digest"]), note["digest"])
        return Root(note["digest"], workspace.file(note)), Config(**note["config"])

    async def _committed(self, folder: Path) -> Start:
        """The host never reads a guest's disk, so a VM turns that into a layer."""
        workspace, manifest = self.workspace, snapshot_format.Manifest.read(folder)
        record = manifest.record
        expected = links.only(record.checksums, [IMAGE]) | links.only(manifest.checksums, [DISK])
        if found := await verify.find_faults(folder, expected):
            raise links.cannot_boot(found)
        image = workspace.scratch() / IMAGE
        await asyncio.to_thread(files.link_or_copy, folder / IMAGE, image)
        async with guest.on_disk(workspace, image, folder / DISK, record.shape) as changes:
            layer = await workspace.cache.receive(changes, workspace.directory)
        config = replace(record.template_config(self._env_of(record)), has_saved_directories=True)
        return Root(record.boot.template_digest, image).under(workspace.directory / layer), config

    def _env_of(self, record: Record) -> dict[str, str]:
        """Return its template's variables. The sandbox's own may be secrets."""
        if env := {k: v for k, v in record.env.items() if trust_paths.ENVIRONMENT.get(k) != v}:
            return env
        # A record from the first release has them sealed among its own.
        if folder := self.workspace.host.assets.template(record.boot.template_digest):
            return Manifest.read(folder).env
        self.workspace.say("note: the source has no variables on record from its template")
        return {}


def _config_of(manifest: Manifest) -> Config:
    config = Config(**{each.name: getattr(manifest, each.name) for each in fields(Config)})
    return replace(config, workdir=config.workdir or SEED_HOME)
