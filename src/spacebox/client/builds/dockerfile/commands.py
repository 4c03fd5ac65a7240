"""Translates RUN, which runs in the build, and CMD, ENTRYPOINT and HEALTHCHECK."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.syntax import Instruction, json_form
from spacebox.model.errors import InvalidRequestError

AddNote = Callable[[Instruction, str], None]

_DEFAULT_SHELL = ("/bin/sh", "-c")
# The kernel honours a #! line only in a file.
_RUN_AS_FILE = (
    'file=$(mktemp) && printf %s "$1" >"$file" && chmod 700 "$file" && "$file";'
    ' status=$?; rm -f "$file"; exit $status'
)


def run_command(instruction: Instruction) -> str | list[str]:
    text, heredocs = instruction.text, instruction.heredocs
    if not heredocs:
        return _required(text, "RUN")
    if text != heredocs[0].opener:
        return limits.checked_text(instruction.text_with_heredocs, "a command")
    script = limits.checked_text(heredocs[0].text or "\n", "a script")
    return [*_DEFAULT_SHELL, _RUN_AS_FILE, "sh", script] if script.startswith("#!") else script


def _command(text: str) -> str | list[str]:
    argv = json_form(text)
    return limits.checked_text(text, "a command") if argv is None else argv


def _required(text: str, what: str) -> str | list[str]:
    if not (command := _command(text)):
        raise InvalidRequestError(f"{what} needs a command")
    return command


@dataclass(frozen=True)
class _Setting:
    instruction: Instruction
    command: str | list[str]
    # The SHELL in effect at this instruction.
    shell: tuple[str, ...]
    inherited: bool = False

    @property
    def argv(self) -> list[str]:
        return [*self.shell, self.command] if isinstance(self.command, str) else self.command


class StartCommand:
    """The start command and health check that a stage sets or inherits."""

    def __init__(
        self, note: AddNote, parent: "StartCommand | None" = None, shell: list[str] | None = None
    ) -> None:
        """A stage has a `parent` stage, or a base that may have set a `shell`."""
        self._note = note
        self._shell: tuple[str, ...] = parent._shell if parent else tuple(shell or _DEFAULT_SHELL)
        self._settings: dict[str, _Setting] = {
            keyword: replace(setting, inherited=True)
            for keyword, setting in (parent._settings if parent else {}).items()
        }

    def set_shell(self, instruction: Instruction) -> list[str]:
        if not (argv := json_form(instruction.text)):
            raise InvalidRequestError('SHELL takes the JSON form, as in ["/bin/bash", "-c"]')
        self._shell = tuple(argv)
        return argv

    def set(self, instruction: Instruction) -> None:
        keyword = instruction.keyword
        is_health_check = keyword == "HEALTHCHECK"
        command = (
            self._health_command(instruction) if is_health_check else _command(instruction.text)
        )
        if (earlier := self._settings.get(keyword)) and not earlier.inherited:
            self._note(earlier.instruction, f"{keyword} is replaced on line {instruction.line}")
        self._settings[keyword] = _Setting(instruction, command, self._shell)
        if keyword == "ENTRYPOINT" and (cmd := self._settings.get("CMD")) and cmd.inherited:
            del self._settings["CMD"]
        limits.check_count(self._argv(), limits.MAX_ARGUMENTS, "arguments")

    def final_steps(self) -> list[tuple[Instruction, dict[str, Any]]]:
        entrypoint, cmd, check = map(self._settings.get, ("ENTRYPOINT", "CMD", "HEALTHCHECK"))
        if cmd and cmd.command and entrypoint and isinstance(entrypoint.command, str):
            self._note(cmd.instruction, "CMD has no effect with an ENTRYPOINT in shell form")
        runtime: dict[str, Any] = {}
        if argv := self._argv():
            runtime = {"command": argv, "optional": True, "after_entrypoint": entrypoint is None}
        if check:
            ready = check.command
            runtime |= {"ready_command": ready} if ready else {"no_ready_check": True}
        steps: list[tuple[Instruction, dict[str, Any]]] = []
        if entrypoint:
            steps.append((entrypoint.instruction, {"entrypoint": entrypoint.argv}))
        if (setting := entrypoint or cmd) and not argv:
            # An empty CMD or ENTRYPOINT clears the base's command.
            steps.append((setting.instruction, {"clear_runtime": {}}))
        if runtime and (setting := entrypoint or cmd or check):
            steps.append((setting.instruction, {"set_runtime": runtime}))
        return steps

    def _argv(self) -> list[str]:
        entrypoint, cmd = map(self._settings.get, ("ENTRYPOINT", "CMD"))
        if entrypoint and isinstance(entrypoint.command, str):
            return entrypoint.argv
        return [argument for each in (entrypoint, cmd) if each for argument in each.argv]

    def _health_command(self, instruction: Instruction) -> str | list[str]:
        for flag in instruction.flags:
            self._note(instruction, f"HEALTHCHECK --{flag} has no effect here")
        kind, *rest = instruction.text.split(maxsplit=1)
        if kind.upper() == "NONE" and not rest:
            return []
        if kind.upper() != "CMD":
            raise InvalidRequestError("HEALTHCHECK takes CMD and a command, or only NONE")
        return _required("".join(rest), "HEALTHCHECK CMD")
