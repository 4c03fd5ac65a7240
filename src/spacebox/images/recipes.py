"""Builds the built-in images: when they are missing or damaged, and to update their packages."""

import hashlib
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.host.checksums import hashing
from spacebox.images import code_interpreter, docker, kernel, templates, tools
from spacebox.images.assets import BUILD_ID, Assets
from spacebox.images.debian import Debian, Progress
from spacebox.images.kernel import OwnKernel
from spacebox.images.templates import Manifest
from spacebox.model.templates.built_in import BASE, CODE_INTERPRETER, DOCKER, ON_DEMAND, SEED

# Called with the name of what is being built and the step that it has reached.
BuildProgress = Callable[[str, str], None]
# Writes the last path from an image and its layers, working in the directory before it.
Flatten = Callable[[Path, list[Path], Path, Path], None]

SYSTEM = "system"
# Every host needs these before its first sandbox.
REQUIRED = (SEED, SYSTEM)
# What is downloaded for an image is cached apart from our own code, which changes more often.
_KERNEL, _PYTHON, _LIBRARIES = "kernel", "python", "libraries"
# When a part was downloaded, in seconds since 1970.
FETCHED_AT = "fetched-at"


@dataclass(frozen=True)
class Recipes:
    """Each `target` is a home's cache, which links to the files in `cache`, or `cache` itself."""

    debian: Debian
    cache: ArtifactCache
    flatten: Flatten | None = None
    progress: BuildProgress = lambda _asset, _step: None
    own_kernel: OwnKernel | None = None

    @cached_property
    def keys(self) -> dict[str, str]:
        """The name of each image's folder. It does not depend on the versions of packages."""
        parts, source = self._part_keys, self._source(self.debian)
        base = cache_key(BASE, source, templates.BASE_PACKAGES, templates.BASE_SCRIPT)
        layers = parts[_LIBRARIES], code_interpreter.program_digest()
        engine = docker.PACKAGES, docker.SCRIPT, asdict(docker.DAEMON)
        return {
            SEED: cache_key(SEED, source, templates.SEED_PACKAGES, templates.SEED_SCRIPT),
            SYSTEM: cache_key(SYSTEM, parts[_KERNEL], parts[_PYTHON], tools.agent_digest()),
            BASE: base,
            CODE_INTERPRETER: cache_key(CODE_INTERPRETER, base, layers),
            DOCKER: cache_key(DOCKER, self._source(docker.source(self.debian)), engine),
        }

    def missing(self, target: ArtifactCache) -> list[str]:
        return [name for name in REQUIRED if target.find(self.keys[name]) is None]

    def assets(self, target: ArtifactCache) -> Assets:
        """Build any missing image. The others are verified later, so damage can't stop a start."""
        keys = self.keys
        seed, system = (
            target.directory / keys[name] if target.contains(keys[name]) else self.get(target, name)
            for name in REQUIRED
        )
        later = {name: (target, keys[name]) for name in ON_DEMAND}
        return Assets(system, {SEED: seed}, on_demand=later)

    def get(self, target: ArtifactCache, name: str) -> Path:
        """One of `keys`. It is built if it is missing or damaged."""
        return target.get(self.keys[name], partial(self._build_and_stamp, name, target))

    def update(self, target: ArtifactCache) -> list[str]:
        """Build the images that exist again, from today's packages, and return their names."""
        names = [name for name, key in self.keys.items() if target.find(key)]
        if SYSTEM in names:
            for part in (_KERNEL, _PYTHON):
                self.cache.rebuild(self._part_keys[part], partial(self._build_part, part))
        for name in names:
            target.rebuild(self.keys[name], partial(self._build_and_stamp, name, target))
        return names

    def fetched_at(self, target: ArtifactCache) -> dict[str, float]:
        """When Debian's packages were fetched for each image that exists."""
        times = {}
        for name, key in self.keys.items():
            # The interpreter has base's packages.
            if name != CODE_INTERPRETER and (folder := target.find(key)):
                with suppress(OSError, ValueError):  # It is damaged.
                    times[name] = (
                        float((folder / FETCHED_AT).read_text())
                        if name == SYSTEM
                        else Manifest.read(folder).built_at
                    )
        return times

    @cached_property
    def _part_keys(self) -> dict[str, str]:
        source = self._source(self.debian)
        own = self.own_kernel.fingerprint() if self.own_kernel else None
        return {
            _KERNEL: cache_key(_KERNEL, source, kernel.MODULES, kernel.INIT, own),
            _PYTHON: cache_key(_PYTHON, source, tools.PYTHON_PACKAGES),
            _LIBRARIES: cache_key(_LIBRARIES, source, code_interpreter.LIBRARIES),
        }

    @staticmethod
    def _source(debian: Debian) -> tuple[str, str]:
        return debian.suite, debian.arch.name

    def _build_and_stamp(self, name: str, target: ArtifactCache, folder: Path) -> None:
        self.progress(name, "starting")
        self._build(name, target, folder)
        digest = hashlib.sha256()
        for path in sorted(folder.iterdir()):
            digest.update(bytes.fromhex(hashing.checksum(path).removeprefix(hashing.SHA256)))
        (folder / BUILD_ID).write_text(digest.hexdigest())

    def _build(self, name: str, target: ArtifactCache, folder: Path) -> None:
        progress = partial(self.progress, name)
        if name == SYSTEM:
            boot, python = self._part(_KERNEL), self._part(_PYTHON)
            for file in (kernel.KERNEL, kernel.INITRD):
                files.link_or_copy(boot / file, folder / file)
            oldest = min(int((part / FETCHED_AT).read_text()) for part in (boot, python))
            (folder / FETCHED_AT).write_text(str(oldest))
            tools.build(self.debian, python, boot / kernel.MODULES_TAR, folder)
        elif name == CODE_INTERPRETER:
            self._build_interpreter(self.get(target, BASE), folder, progress)
        else:
            build = {SEED: templates.build_seed, BASE: templates.build_base, DOCKER: docker.build}
            build[name](self.debian, folder, progress)

    def _build_interpreter(self, base: Path, folder: Path, progress: Progress) -> None:
        assert self.flatten
        libraries = self._part(_LIBRARIES) / code_interpreter.LIBRARIES_LAYER
        progress("writing the image")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            code_interpreter.write_program_layer(program := Path(scratch, "program.tar"))
            image, layers = folder / templates.IMAGE, [libraries, program]
            self.flatten(base / templates.IMAGE, layers, Path(scratch), image)
        below, command = Manifest.read(base), code_interpreter.COMMAND
        templates.describe(folder, ON_DEMAND[CODE_INTERPRETER], below.user, below.env, command)

    def _part(self, part: str) -> Path:
        return self.cache.get(self._part_keys[part], partial(self._build_part, part))

    def _build_part(self, part: str, folder: Path) -> None:
        progress = partial(self.progress, part)
        if part == _KERNEL:
            kernel.build(self.debian, folder, progress, own=self.own_kernel)
        elif part == _PYTHON:
            tools.build_python(self.debian, folder, progress)
        else:
            code_interpreter.build_libraries(self.debian, self._part(_PYTHON), folder, progress)
        (folder / FETCHED_AT).write_text(f"{time.time():.0f}")
