"""A Dockerfile's stages, and what a name in FROM or --from means."""

import re
from dataclasses import dataclass, field

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.client.builds.dockerfile.syntax import Instruction
from spacebox.client.builds.dockerfile.variables import Scope
from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import expand

_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")
_ARCHITECTURE_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
# The variants that every processor of an architecture can run.
_BASELINE_VARIANTS = ("", "v1", "v8")


@dataclass(eq=False)
class DockerfileStage:
    index: int
    opening: Instruction
    body: list[Instruction] = field(default_factory=list)


# A string names an image or a template, or is "scratch".
Origin = DockerfileStage | str


class Stages:
    def __init__(self, source: SourceFile, instructions: list[Instruction], outer: Scope) -> None:
        """Group instructions into stages, and declare the ARGs before the first FROM in `outer`."""
        self.all: list[DockerfileStage] = []
        self._source = source
        self._outer = outer
        self._by_name: dict[str, DockerfileStage] = {}
        for instruction in instructions:
            with source.checking(instruction.line):
                if instruction.keyword == "FROM":
                    self._add_stage(instruction)
                elif self.all:
                    self.all[-1].body.append(instruction)
                elif instruction.keyword == "ARG":
                    outer.declare(instruction)
                else:
                    raise InvalidRequestError("only ARG may come before the first FROM; move it")
        if not self.all:
            source.raise_refusals()
            raise InvalidRequestError(f"{source.name} has no FROM")

    def target(self, name: str | None) -> DockerfileStage:
        if stage := self._by_name.get(name.lower()) if name else self.all[-1]:
            return stage
        names = ", ".join(self._by_name) or "none"
        message = f"{self._source.name} has no stage {name}; its named stages are: {names}"
        raise InvalidRequestError(message, field="target")

    def base_of(self, stage: DockerfileStage) -> Origin:
        if not (reference := expand(word := stage.opening.words[0], self._outer)):
            raise InvalidRequestError(f"{word[:80]} is empty; give its value with --build-arg")
        earlier = self._by_name.get(_checked(reference).lower())
        return earlier if earlier and earlier.index < stage.index else reference

    def check_platform(self, stage: DockerfileStage, ours: str) -> None:
        wanted = expand(stage.opening.flags.get("platform", ""), self._outer).lower()
        architecture, _, variant = wanted.removeprefix("linux").removeprefix("/").partition("/")
        architecture = _ARCHITECTURE_ALIASES.get(architecture, architecture)
        if architecture and (f"linux/{architecture}" != ours or variant not in _BASELINE_VARIANTS):
            raise InvalidRequestError(
                f"--platform={wanted[:80]} is not the server's, which is {ours}; remove the flag, "
                "or build on a server of that platform"
            )

    def named(self, reference: str) -> Origin:
        """Return the stage with this name or number. Any other name is an image's."""
        if not _checked(reference).isdecimal():
            return self._by_name.get(reference.lower(), reference)
        if int(reference) >= len(self.all):
            raise InvalidRequestError(f"there is no stage {reference}; they are numbered from 0")
        return self.all[int(reference)]

    def _add_stage(self, opening: Instruction) -> None:
        self.all.append(stage := DockerfileStage(len(self.all), opening))
        match [word.lower() for word in opening.words[1:]]:
            case []:
                pass
            case ["as", name] if name in self._by_name:
                raise InvalidRequestError(f"there is already a stage {name}; rename one")
            case ["as", name] if _STAGE_NAME.fullmatch(name):
                self._by_name[name] = stage
            case ["as", name]:
                raise InvalidRequestError(
                    f"{name} can't name a stage; use a letter, then letters, digits, _ . or -"
                )
            case _:
                raise InvalidRequestError("FROM takes an image, and then AS NAME or nothing")


def _checked(reference: str) -> str:
    return limits.checked_word(reference, "the image's name", limits.MAX_REFERENCE_BYTES)
