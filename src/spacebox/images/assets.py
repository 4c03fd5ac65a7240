"""Where the images that guests boot from are."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from spacebox.host.artifact_cache import ArtifactCache
from spacebox.images import templates
from spacebox.images.templates import Manifest
from spacebox.model.errors import NotFoundError
from spacebox.model.templates.builds import PULLED, is_stored
from spacebox.model.templates.built_in import canonical

BUILD_ID = "build-id"


@dataclass(frozen=True)
class Assets:
    """The folders of the built-in images."""

    # The kernel, its initrd and the tools drive, which work only together.
    system: Path
    templates: dict[str, Path]
    releases: ArtifactCache | None = None
    pulled: ArtifactCache | None = None
    # Where each template that is built on demand is, or will be.
    on_demand: dict[str, tuple[ArtifactCache, str]] = field(default_factory=dict)

    @property
    def folders(self) -> list[Path]:
        later = (target.directory / key for target, key in self.on_demand.values())
        return [self.system, *self.templates.values(), *later]

    def template(self, key: str) -> Path | None:
        """`key` is a built-in template's name, or the key of a release, dataset or image."""
        if is_stored(key):
            stored = self.pulled if key.startswith(PULLED) else self.releases
            return stored.find(key) if stored else None
        if place := self.on_demand.get(canonical(key)):
            return place[0].find(place[1])
        return self.templates.get(key)

    def image(self, template: str) -> Path:
        return self._require(template) / templates.IMAGE

    def manifest(self, template: str) -> Manifest:
        return Manifest.read(self._require(template))

    @property
    def fingerprint(self) -> list[str]:
        """Names the exact bytes beneath a template: one recipe never builds the same ones twice."""
        with suppress(FileNotFoundError, UnicodeError):  # If they are damaged, no base fits them.
            return [(self.system / BUILD_ID).read_text()]
        return []

    def _require(self, template: str) -> Path:
        if folder := self.template(template):
            return folder
        raise NotFoundError("the template has been deleted", field="template")
