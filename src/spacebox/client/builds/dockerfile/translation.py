"""Turns the stages that a target needs into a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spacebox.client.builds.dockerfile import copies, limits
from spacebox.client.builds.dockerfile.commands import StartCommand, run_command
from spacebox.client.builds.dockerfile.context import BuildContext
from spacebox.client.builds.dockerfile.mounts import RunFlags
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.client.builds.dockerfile.stages import DockerfileStage, Origin, Stages
from spacebox.client.builds.dockerfile.syntax import Instruction, parse
from spacebox.client.builds.dockerfile.variables import Scope
from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.builds import BaseConfig
from spacebox.util.shell_words import expand

# Asks the server about a reference after FROM, or with none about itself.
Inspect = Callable[[str | None], BaseConfig]
Step = dict[str, Any]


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
    inspect: Inspect,
    *,
    build_args: Mapping[str, str] = {},
    target: str | None = None,
) -> Translation:
    """Translate a Dockerfile. Its tars go in `scratch`, which the caller removes after upload."""
    source, files = SourceFile.read(dockerfile), BuildContext(context, dockerfile, scratch)
    return _Translator(source, files, scratch, inspect, build_args).translate(target)


@dataclass
class _State:
    """What a stage has set so far. A stage that is FROM it starts with this."""

    scope: Scope
    start_command: StartCommand
    onbuild: list[str] = field(default_factory=list)


class _Translator:
    """Each stage is translated when it is first needed, so it comes before those that need it."""

    def __init__(
        self,
        source: SourceFile,
        context: BuildContext,
        scratch: Path,
        inspect: Inspect,
        build_args: Mapping[str, str],
    ) -> None:
        self._source = source
        self._inspect = inspect
        instructions = parse(source)
        self._platform = inspect(None).platform
        self._global_scope = Scope.outermost(build_args, self._platform)
        self._stages = Stages(source, instructions, self._global_scope)
        self._copies = copies.LocalCopies(context, scratch, self._note, self._add_download)
        self._run_flags = RunFlags(self._copies, self._note, self._index_by_name)
        self._notes: set[tuple[int, str]] = set()
        self._emitted: list[dict[str, Any]] = []
        self._indexes: dict[Origin, int] = {}
        self._states: dict[DockerfileStage, _State] = {}
        self._under_way: list[DockerfileStage] = []

    def translate(self, target: str | None) -> Translation:
        stage = self._stages.target(target)
        with self._source.checking(stage.opening.line):
            self._index_of(stage, stage.opening)
            for instruction, step in self._states[stage].start_command.final_steps():
                self._append(self._emitted[-1]["steps"], instruction, [step])
        self._source.raise_refusals()
        for skipped in (each for each in self._stages.all if each not in self._states):
            self._note(skipped.opening, "the target does not need this stage, so it is skipped")
        notes = [f"line {line}: {text}" for line, text in sorted(self._notes)]
        scopes = [self._global_scope, *(state.scope for state in self._states.values())]
        declared = {name for scope in scopes for name in scope.declared}
        for name in sorted(self._global_scope.build_args.keys() - declared):
            notes.append(f"the build argument {name} has no effect, since no ARG declares it")
        *earlier, last = self._emitted
        recipe = {**last, "stages": earlier, "syntax": "dockerfile"}
        return Translation(recipe, blobs=self._copies.blobs, notes=notes)

    def _index_by_name(self, reference: str, instruction: Instruction) -> int:
        return self._index_of(self._stages.named(reference), instruction)

    def _index_of(self, origin: Origin, instruction: Instruction) -> int:
        if origin in self._under_way:
            raise InvalidRequestError("that stage needs this one; take the files from another")
        if origin not in self._indexes:
            if isinstance(origin, DockerfileStage):
                limits.check_count(
                    [*self._under_way, origin], limits.MAX_STAGES, "stages in a build"
                )
                self._under_way.append(origin)
                try:
                    self._indexes[origin] = self._translate_stage(origin)
                finally:
                    self._under_way.pop()
            else:
                self._indexes[origin] = self._emit(_outside(origin), instruction, [])
        return self._indexes[origin]

    def _translate_stage(self, stage: DockerfileStage) -> int:
        opening, steps = stage.opening, list[Step]()
        # If its base is refused, the stage is still checked, as if it were FROM scratch.
        origin, triggers = _outside("scratch"), list[Instruction]()
        state = _State(self._global_scope.for_first_stage({}), StartCommand(self._note))
        with self._source.checking(opening.line):
            self._stages.check_platform(stage, self._platform)
            origin, state = self._start_from(self._stages.base_of(stage), opening)
            triggers = [each for text in state.onbuild for each in _triggered(text, opening)]
            self._append(steps, opening, state.scope.proxy_steps())
        state = self._states[stage] = replace(state, onbuild=[])
        for instruction in (*triggers, *stage.body):
            with self._source.checking(instruction.line):
                self._append(steps, instruction, self._steps(state, instruction))
        return self._emit(origin, opening, steps)

    def _start_from(self, base: Origin, opening: Instruction) -> tuple[dict[str, Any], _State]:
        if isinstance(base, DockerfileStage):
            origin = {"from_stage": {"index": self._index_of(base, opening)}}
            parent = self._states[base]
            start_command = StartCommand(self._note, parent.start_command)
            return origin, _State(parent.scope.for_child_stage(), start_command, parent.onbuild)
        config = BaseConfig(self._platform) if base == "scratch" else self._inspect(base)
        scope = self._global_scope.for_first_stage(config.env)
        start_command = StartCommand(self._note, shell=config.shell)
        return _outside(base), _State(scope, start_command, config.onbuild)

    def _steps(self, state: _State, instruction: Instruction) -> list[Step]:
        scope = state.scope
        match keyword := instruction.keyword:
            case "RUN":
                command = run_command(instruction)
                return [{"run": {"command": command, **self._run_flags.fields(instruction, scope)}}]
            case "ARG":
                return scope.declare(instruction)
            case "ENV":
                return scope.assign(instruction)
            case "WORKDIR" | "USER":
                word = limits.checked_word(instruction.text, f"a {keyword}")
                return [{keyword.lower(): scope.checked(word)}]
            case "SHELL":
                return [{"shell": state.start_command.set_shell(instruction)}]
            case "COPY" if "from" in instruction.flags:
                if "$" in (reference := instruction.flags["from"]):
                    message = "--from takes no variables; name a stage with FROM ... AS"
                    raise InvalidRequestError(message)
                index = self._index_by_name(expand(reference, {}), instruction)
                return copies.from_stage(instruction, index, scope)
            case "COPY" | "ADD":
                return self._copies.steps(instruction, scope)
            case "CMD" | "ENTRYPOINT" | "HEALTHCHECK":
                state.start_command.set(instruction)
            case "ONBUILD":
                text = limits.checked_text(instruction.text_with_heredocs, "an ONBUILD")
                _triggered(text, instruction)  # It refuses now what no child could use.
                state.onbuild.append(text)
                return [{"onbuild": text}]
            case _:
                self._note(instruction, f"{keyword} has no effect here")
        return []

    def _add_download(self, instruction: Instruction, step: Step) -> int:
        origin = {"from_template": {"base": "seed"}}
        return self._emit(origin, instruction, [{"label": instruction.label, **step}])

    def _append(self, steps: list[Step], instruction: Instruction, more: list[Step]) -> None:
        had_room = len(steps) <= limits.MAX_STEPS
        steps += [{"label": instruction.label, **step} for step in more]
        if had_room:
            limits.check_count(steps, limits.MAX_STEPS, "steps in a stage")

    def _emit(self, origin: dict[str, Any], instruction: Instruction, steps: list[Step]) -> int:
        self._emitted.append({"label": instruction.label, "origin": origin, "steps": steps})
        if len(self._emitted) == limits.MAX_STAGES + 1:
            with self._source.checking(instruction.line):
                limits.check_count(self._emitted, limits.MAX_STAGES, "stages in a build")
        return len(self._emitted) - 1

    def _note(self, instruction: Instruction, text: str) -> None:
        self._notes.add((instruction.line, text))


def _outside(reference: str) -> dict[str, Any]:
    return (
        {"from_scratch": {}} if reference == "scratch" else {"from_any": {"reference": reference}}
    )


def _triggered(text: str, at: Instruction) -> list[Instruction]:
    """Parse what follows an ONBUILD. It counts as being on the line of `at`."""
    source = SourceFile("its ONBUILD,", text.encode())
    instructions = parse(source)
    source.raise_refusals()
    for each in instructions:
        if each.keyword in ("ONBUILD", "FROM", "MAINTAINER"):
            raise InvalidRequestError(f"{each.keyword} can't follow ONBUILD; remove it")
    prefix = f"line {at.line}: ONBUILD "
    return [
        replace(each, line=at.line, label=prefix + each.label.partition(": ")[2])
        for each in instructions
    ]
