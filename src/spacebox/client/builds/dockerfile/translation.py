"""Turns the stages that a target needs into a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spacebox.client.builds.dockerfile import copies, limits
from spacebox.client.builds.dockerfile.commands import StartCommand, run_command
from spacebox.client.builds.dockerfile.context import BuildContext
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.client.builds.dockerfile.stages import DockerfileStage, Origin, Stages
from spacebox.client.builds.dockerfile.syntax import Instruction, parse
from spacebox.client.builds.dockerfile.variables import Scope, checked_syntax


@dataclass(frozen=True)
class Translation:
    recipe: dict[str, Any]
    # The tars that the recipe names, by SHA-256.
    blobs: dict[str, Path] = field(default_factory=dict)
    # What was accepted but has no effect, for the user to read.
    notes: list[str] = field(default_factory=list)


def translate(
    dockerfile: Path,
    context: Path,
    scratch: Path,
    *,
    build_args: Mapping[str, str] = {},
    target: str | None = None,
) -> Translation:
    """Translate a Dockerfile. Its tars go in `scratch`, which the caller removes after upload."""
    source = SourceFile.read(dockerfile)
    translator = _Translator(
        source, BuildContext(context, dockerfile, scratch), scratch, build_args
    )
    return translator.translate(target)


class _Translator:
    def __init__(
        self,
        source: SourceFile,
        context: BuildContext,
        scratch: Path,
        build_args: Mapping[str, str],
    ) -> None:
        self._source = source
        self._global_scope = Scope.outermost(build_args)
        self._stages = Stages(source, parse(source), self._global_scope)
        self._copies = copies.LocalCopies(context, scratch, self._note)
        self._notes: set[tuple[int, str]] = set()
        self._emitted: list[dict[str, Any]] = []
        self._indexes: dict[Origin, int] = {}
        self._scopes: dict[DockerfileStage, Scope] = {}
        self._start_commands: dict[DockerfileStage, StartCommand] = {}

    def translate(self, target: str | None) -> Translation:
        needed = self._stages.needed_for(target)
        for stage in self._stages.all:
            if stage in needed:
                self._translate_stage(stage)
            else:
                self._note(stage.opening, "the target does not need this stage, so it is skipped")
        *earlier, last = self._emitted
        if final := self._start_commands[needed[-1]].final_step():
            instruction, step = final
            self._append(last["steps"], instruction, [step])
        notes = [f"line {line}: {text}" for line, text in sorted(self._notes)]
        declared = self._global_scope.declared.union(
            *(scope.declared for scope in self._scopes.values())
        )
        for name in sorted(self._global_scope.build_args.keys() - declared):
            notes.append(f"the build argument {name} has no effect, since no ARG declares it")
        recipe = {**last, "stages": earlier, "syntax": "dockerfile"}
        return Translation(recipe, blobs=self._copies.blobs, notes=notes)

    def _translate_stage(self, stage: DockerfileStage) -> None:
        base = self._stages.base_of(stage)
        if isinstance(base, DockerfileStage):
            self._scopes[stage] = self._scopes[base].for_child_stage()
            self._start_commands[stage] = StartCommand(self._note, self._start_commands[base])
        else:
            self._scopes[stage] = self._global_scope.for_first_stage(has_base=base != "scratch")
            self._start_commands[stage] = StartCommand(self._note)
        steps: list[dict[str, Any]] = []
        for instruction in stage.body:
            with self._source.errors_at(instruction.line):
                self._append(steps, instruction, self._steps(stage, instruction))
        self._indexes[stage] = self._emit(base, stage.opening, steps)

    def _steps(self, stage: DockerfileStage, instruction: Instruction) -> list[dict[str, Any]]:
        scope, start_command = self._scopes[stage], self._start_commands[stage]
        match keyword := instruction.keyword:
            case "RUN":
                return [{"run": {"command": run_command(instruction)}}]
            case "ARG":
                return scope.declare(instruction)
            case "ENV":
                return scope.assign(instruction)
            case "WORKDIR" | "USER":
                word = limits.checked_word(instruction.text, f"a {keyword}")
                return [{keyword.lower(): checked_syntax(word)}]
            case "SHELL":
                return [{"shell": start_command.set_shell(instruction)}]
            case "COPY" if "from" in instruction.flags:
                origin = self._stages.copied_from(stage, instruction)
                if origin not in self._indexes:
                    self._indexes[origin] = self._emit(origin, instruction, [])
                return copies.from_stage(instruction, self._indexes[origin])
            case "COPY" | "ADD":
                return self._copies.steps(instruction, scope)
            case "CMD" | "ENTRYPOINT" | "HEALTHCHECK":
                start_command.set(instruction)
            case _:
                self._note(instruction, f"{keyword} has no effect here")
        return []

    def _append(
        self, steps: list[dict[str, Any]], instruction: Instruction, more: list[dict[str, Any]]
    ) -> None:
        steps += [{"label": instruction.label, **step} for step in more]
        with self._source.errors_at(instruction.line):
            limits.check_count(steps, limits.MAX_STEPS, "steps in a stage")

    def _emit(self, base: Origin, instruction: Instruction, steps: list[dict[str, Any]]) -> int:
        origin: dict[str, Any]
        if isinstance(base, DockerfileStage):
            origin = {"from_stage": {"index": self._indexes[base]}}
        elif base == "scratch":
            origin = {"from_scratch": {}}
        else:
            origin = {"from_any": {"reference": base}}
        self._emitted.append({"label": instruction.label, "origin": origin, "steps": steps})
        with self._source.errors_at(instruction.line):
            limits.check_count(self._emitted, limits.MAX_STAGES, "stages in a build")
        return len(self._emitted) - 1

    def _note(self, instruction: Instruction, text: str) -> None:
        self._notes.add((instruction.line, text))
