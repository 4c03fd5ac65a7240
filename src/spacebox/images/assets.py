"""Everything that a guest boots from, built when missing."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spacebox.host.shelf import Shelf, shelf_key
from spacebox.images import kernel, templates, tools
from spacebox.images.debian import Debian, Progress
from spacebox.images.templates import Manifest
from spacebox.model.errors import NotFoundError

# Called with the name of what is being built and the step that it has reached.
BuildProgress = Callable[[str, str], None]

_BUILD_ID = "build-id"


@dataclass(frozen=True)
class Assets:
    """Folders on a shelf."""

    boot: Path
    tools: Path
    templates: dict[str, Path]
    releases: Shelf | None = None

    @property
    def folders(self) -> list[Path]:
        return [self.boot, self.tools, *self.templates.values()]

    def template(self, key: str) -> Path | None:
        """`key` is a built-in template's name, or a release's digest."""
        if self.releases and key.startswith("sha256:"):
            return self.releases.find(key)
        return self.templates.get(key)

    def files(self, template: str) -> dict[str, Path]:
        return self.files_with(self._require(template) / templates.IMAGE)

    def files_with(self, image: Path) -> dict[str, Path]:
        return {
            "kernel": self.boot / "kernel",
            "initrd": self.boot / "initrd",
            "tools": self.tools / "tools",
            "template": image,
        }

    def manifest(self, template: str) -> Manifest:
        return Manifest.read(self._require(template))

    @cached_property
    def fingerprint(self) -> list[str]:
        """Names the exact bytes beneath a template: one recipe never builds the same ones twice."""
        return [(folder / _BUILD_ID).read_text() for folder in (self.boot, self.tools)]

    def _require(self, template: str) -> Path:
        if folder := self.template(template):
            return folder
        raise NotFoundError("the template has been deleted", field="template")


@dataclass(frozen=True)
class Recipes:
    debian: Debian
    cache: Shelf
    progress: BuildProgress = lambda _asset, _step: None

    @property
    def keys(self) -> dict[str, str]:
        source = (self.debian.suite, self.debian.arch.name)
        return {
            "kernel": shelf_key("kernel", source, kernel.MODULES, kernel.INIT),
            "tools": shelf_key("tools", source, tools.PYTHON_PACKAGES, tools.agent_digest()),
            "seed": shelf_key("seed", source, templates.SEED_PACKAGES, templates.SEED_SCRIPT),
        }

    def missing(self, shelf: Shelf) -> list[str]:
        return [name for name, key in self.keys.items() if shelf.find(key) is None]

    def assets(self, shelf: Shelf) -> Assets:
        seed = self._get(shelf, "seed", templates.build_seed)
        return Assets(self.boot(shelf), self.tools(shelf), {"seed": seed})

    def boot(self, shelf: Shelf) -> Path:
        return self._get(shelf, "kernel", kernel.build)

    def tools(self, shelf: Shelf) -> Path:
        def build(debian: Debian, folder: Path, progress: Progress) -> None:
            key = shelf_key("python", debian.suite, debian.arch.name, tools.PYTHON_PACKAGES)
            python = self.cache.get(key, lambda into: tools.build_python(debian, into, progress))
            tools.build(debian, python, folder)

        return self._get(shelf, "tools", build)

    def _get(
        self, shelf: Shelf, name: str, build: Callable[[Debian, Path, Progress], None]
    ) -> Path:
        def build_and_stamp(folder: Path) -> None:
            self.progress(name, "starting")
            build(self.debian, folder, lambda step: self.progress(name, step))
            digest = hashlib.sha256()
            for path in sorted(folder.iterdir()):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            (folder / _BUILD_ID).write_text(digest.hexdigest())

        return shelf.get(self.keys[name], build_and_stamp)
