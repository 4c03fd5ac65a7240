"""A Dockerfile's stages, and which of them a target needs."""

import re
from dataclasses import dataclass, field

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.client.builds.dockerfile.syntax import Instruction
from spacebox.client.builds.dockerfile.variables import Scope
from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import expand

_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")
_NATIVE_PLATFORMS = ("$BUILDPLATFORM", "${BUILDPLATFORM}", "$TARGETPLATFORM", "${TARGETPLATFORM}")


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
            with source.errors_at(instruction.line):
                if instruction.keyword == "FROM":
                    self._add_stage(instruction)
                elif self.all:
                    self.all[-1].body.append(instruction)
                elif instruction.keyword == "ARG":
                    outer.declare(instruction)
                else:
                    raise InvalidRequestError("only ARG may come before the first FROM")
        if not self.all:
            raise InvalidRequestError(f"{source.name} has no FROM")

    def needed_for(self, target: str | None) -> list[DockerfileStage]:
        """Return the stages that `target` depends on, in order, ending with the target."""
        last = self._by_name.get(target.lower()) if target else self.all[-1]
        if last is None:
            names = ", ".join(self._by_name) or "none"
            message = f"{self._source.name} has no stage {target}; its named stages are: {names}"
            raise InvalidRequestError(message, field="target")
        needed: set[Origin] = {last}
        for stage in reversed(self.all):
            if stage in needed:
                needed.add(self.base_of(stage))
                copies = (each for each in stage.body if "from" in each.flags)
                needed.update(self.copied_from(stage, each) for each in copies)
        return [stage for stage in self.all if stage in needed]

    def base_of(self, stage: DockerfileStage) -> Origin:
        with self._source.errors_at(stage.opening.line):
            reference = _checked(expand(stage.opening.words[0], self._outer))
        earlier = self._by_name.get(reference.lower())
        return earlier if earlier and earlier.index < stage.index else reference

    def copied_from(self, stage: DockerfileStage, copy: Instruction) -> Origin:
        with self._source.errors_at(copy.line):
            if "$" in copy.flags["from"]:
                raise InvalidRequestError(
                    "--from takes no variables; name a stage with FROM ... AS"
                )
            reference = _checked(expand(copy.flags["from"], {}))
            if reference.isdecimal():
                index = int(reference)
            elif named := self._by_name.get(reference.lower()):
                index = named.index
            else:
                return reference
            if index >= stage.index:
                raise InvalidRequestError(f"--from={reference} must be an earlier stage")
            return self.all[index]

    def _add_stage(self, opening: Instruction) -> None:
        platform = opening.flags.get("platform")
        if platform and platform.strip('"') not in _NATIVE_PLATFORMS:
            raise InvalidRequestError(
                f"FROM --platform={platform} is not supported; a template is for the server's own"
            )
        match [word.lower() for word in opening.words[1:]]:
            case []:
                self.all.append(DockerfileStage(len(self.all), opening))
            case ["as", name] if name in self._by_name:
                raise InvalidRequestError(f"there is already a stage {name}")
            case ["as", name] if _STAGE_NAME.fullmatch(name):
                self._by_name[name] = DockerfileStage(len(self.all), opening)
                self.all.append(self._by_name[name])
            case ["as", name]:
                raise InvalidRequestError(f"{name} can't name a stage")
            case _:
                raise InvalidRequestError("FROM takes an image, and then AS NAME or nothing")


def _checked(reference: str) -> str:
    return limits.checked_word(reference, "the image's name", limits.MAX_REFERENCE_BYTES)
