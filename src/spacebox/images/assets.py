"""Everything that a guest boots from, built when missing."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.host.checksums import hashing
from spacebox.images import code_interpreter, kernel, templates, tools
from spacebox.images.debian import Debian, Progress
from spacebox.images.templates import Manifest
from spacebox.model.errors import NotFoundError
from spacebox.model.templates.builds import is_stored
from spacebox.model.templates.built_in import BASE, CODE_INTERPRETER, ON_DEMAND, canonical

# Called with the name of what is being built and the step that it has reached.
BuildProgress = Callable[[str, str], None]
# Writes the last path from an image and its layers, working in the directory before it.
Flatten = Callable[[Path, list[Path], Path, Path], None]

_BUILD_ID = "build-id"


@dataclass(frozen=True)
class Assets:
    """The folders of the built-in images."""

    boot: Path
    tools: Path
    templates: dict[str, Path]
    releases: ArtifactCache | None = None
    # Where each template that is built on demand is, or will be.
    on_demand: dict[str, tuple[ArtifactCache, str]] = field(default_factory=dict)

    @property
    def folders(self) -> list[Path]:
        later = (target.directory / key for target, key in self.on_demand.values())
        return [self.boot, self.tools, *self.templates.values(), *later]

    def template(self, key: str) -> Path | None:
        """`key` is a built-in template's name, a release's digest or a dataset's key."""
        if self.releases and is_stored(key):
            return self.releases.find(key)
        if place := self.on_demand.get(canonical(key)):
            return place[0].find(place[1])
        return self.templates.get(key)

    @property
    def system(self) -> dict[str, Path]:
        """The folders of the system images, by name."""
        return {"kernel": self.boot, "tools": self.tools}

    def image(self, template: str) -> Path:
        return self._require(template) / templates.IMAGE

    def manifest(self, template: str) -> Manifest:
        return Manifest.read(self._require(template))

    @property
    def fingerprint(self) -> list[str]:
        """Names the exact bytes beneath a template: one recipe never builds the same ones twice."""
        with suppress(FileNotFoundError, UnicodeError):  # If they are damaged, no base fits them.
            return [(folder / _BUILD_ID).read_text() for folder in (self.boot, self.tools)]
        return []

    def _require(self, template: str) -> Path:
        if folder := self.template(template):
            return folder
        raise NotFoundError("the template has been deleted", field="template")


@dataclass(frozen=True)
class Recipes:
    debian: Debian
    cache: ArtifactCache
    progress: BuildProgress = lambda _asset, _step: None

    @property
    def keys(self) -> dict[str, str]:
        source = (self.debian.suite, self.debian.arch.name)
        return {
            "kernel": cache_key("kernel", source, kernel.MODULES, kernel.INIT),
            "tools": cache_key("tools", source, tools.PYTHON_PACKAGES, tools.agent_digest()),
            "seed": cache_key("seed", source, templates.SEED_PACKAGES, templates.SEED_SCRIPT),
        }

    @cached_property
    def on_demand_keys(self) -> dict[str, str]:
        source = (self.debian.suite, self.debian.arch.name)
        base = cache_key(BASE, source, templates.BASE_PACKAGES, templates.BASE_SCRIPT)
        layers = self._libraries_key, code_interpreter.program_digest()
        return {BASE: base, CODE_INTERPRETER: cache_key(CODE_INTERPRETER, base, layers)}

    def missing(self, target: ArtifactCache) -> list[str]:
        return [name for name, key in self.keys.items() if target.find(key) is None]

    def assets(self, target: ArtifactCache) -> Assets:
        """Build any missing image. The others are verified later, so damage can't stop a start."""
        keys = self.keys
        seed, boot, tools_drive = (
            target.directory / keys[name] if target.contains(keys[name]) else self.get(target, name)
            for name in ("seed", "kernel", "tools")
        )
        later = {name: (target, key) for name, key in self.on_demand_keys.items()}
        return Assets(boot, tools_drive, {"seed": seed}, on_demand=later)

    def get(self, target: ArtifactCache, name: str) -> Path:
        """One of `keys`. It is built if it is missing or damaged."""
        if name == "seed":
            return self._get(target, name, templates.build_seed)
        return self.boot(target) if name == "kernel" else self.tools(target)

    def on_demand(self, target: ArtifactCache, name: str, flatten: Flatten) -> Path:
        def build_interpreter(debian: Debian, folder: Path, progress: Progress) -> None:
            base = self.on_demand(target, BASE, flatten)
            libraries = self._libraries(progress) / code_interpreter.LIBRARIES_LAYER
            progress("writing the image")
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                code_interpreter.write_program_layer(program := Path(scratch, "program.tar"))
                image, layers = folder / templates.IMAGE, [libraries, program]
                flatten(base / templates.IMAGE, layers, Path(scratch), image)
            below, command = Manifest.read(base), code_interpreter.COMMAND
            templates.describe(folder, ON_DEMAND[name], below.user, below.env, command)

        return self._get(target, name, templates.build_base if name == BASE else build_interpreter)

    def boot(self, target: ArtifactCache) -> Path:
        return self._get(target, "kernel", kernel.build)

    def tools(self, target: ArtifactCache) -> Path:
        def build(debian: Debian, folder: Path, progress: Progress) -> None:
            tools.build(debian, self._python(progress), folder)

        return self._get(target, "tools", build)

    def _python(self, progress: Progress) -> Path:
        key = cache_key("python", self.debian.suite, self.debian.arch.name, tools.PYTHON_PACKAGES)
        return self.cache.get(key, lambda into: tools.build_python(self.debian, into, progress))

    @property
    def _libraries_key(self) -> str:
        source = (self.debian.suite, self.debian.arch.name)
        return cache_key("libraries", source, code_interpreter.LIBRARIES)

    def _libraries(self, progress: Progress) -> Path:
        """Kept apart from our own program, so that an upgrade of spacebox downloads nothing."""

        def build(folder: Path) -> None:
            code_interpreter.build_libraries(self.debian, self._python(progress), folder, progress)

        return self.cache.get(self._libraries_key, build)

    def _get(
        self, target: ArtifactCache, name: str, build: Callable[[Debian, Path, Progress], None]
    ) -> Path:
        def build_and_stamp(folder: Path) -> None:
            self.progress(name, "starting")
            build(self.debian, folder, lambda step: self.progress(name, step))
            digest = hashlib.sha256()
            for path in sorted(folder.iterdir()):
                digest.update(bytes.fromhex(hashing.checksum(path).removeprefix(hashing.SHA256)))
            (folder / _BUILD_ID).write_text(digest.hexdigest())

        return target.get((self.keys | self.on_demand_keys)[name], build_and_stamp)
