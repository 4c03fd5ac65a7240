"""Translates ARG and ENV, and tracks the values that the server will give them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.syntax import Instruction
from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.builds import DEFAULT_PATH, platform_variables
from spacebox.util import shell_words

# These build arguments need no ARG.
_PROXY_NAMES = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]
_PROXIES = (*_PROXY_NAMES, *map(str.upper, _PROXY_NAMES))


@dataclass
class Scope(Mapping[str, str]):
    """The variables before the first FROM, or those of a stage."""

    build_args: Mapping[str, str]
    # The server sets these for every step.
    predefined: dict[str, str]
    variables: dict[str, str]
    outer: "Scope | None" = None
    declared: set[str] = field(default_factory=set)

    @classmethod
    def outermost(cls, build_args: Mapping[str, str], platform: str) -> "Scope":
        predefined = platform_variables(platform)
        given = {name: build_args[name] for name in predefined if name in build_args}
        return cls(build_args, predefined, predefined | given, declared={*given, *_PROXIES})

    def __getitem__(self, name: str) -> str:
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def checked(self, word: str) -> str:
        """Check that a word expands, and return it as it is for the server to expand."""
        shell_words.expand(word, self)
        return word

    def for_first_stage(self, base_env: Mapping[str, str]) -> "Scope":
        variables = {"PATH": DEFAULT_PATH, **self.predefined, **base_env}
        return Scope(self.build_args, self.predefined, variables, outer=self)

    def for_child_stage(self) -> "Scope":
        return replace(self, variables=dict(self.variables), declared=set(self.declared))

    def proxy_steps(self) -> list[dict[str, Any]]:
        given = {name: self.build_args[name] for name in _PROXIES if name in self.build_args}
        return [self._set_arg(name, shell_words.quote(value)) for name, value in given.items()]

    def declare(self, instruction: Instruction) -> list[dict[str, Any]]:
        steps = []
        for item in instruction.words:
            name, equals, default = item.partition("=")
            self.declared.add(limits.checked_word(name, "an ARG's name", limits.MAX_NAME_BYTES))
            if (word := self._word_for_arg(name, default if equals else None)) is not None:
                steps.append(self._set_arg(name, word))
        return steps

    def assign(self, instruction: Instruction) -> list[dict[str, Any]]:
        assigned = {}
        for key, word in _assignments(instruction):
            name = shell_words.expand(key, self)
            if "=" in limits.checked_word(name, "an ENV's name", limits.MAX_NAME_BYTES):
                raise InvalidRequestError(f"{name} can't name a variable")
            assigned[name] = limits.checked_text(word, f"the value of {name}")
        limits.check_count(assigned, limits.MAX_VARIABLES, "variables in one ENV")
        self.variables |= {name: shell_words.expand(word, self) for name, word in assigned.items()}
        return [{"env": {"vars": assigned}}]

    def _set_arg(self, name: str, word: str) -> dict[str, Any]:
        limits.checked_text(word, f"the value of {name}")
        self.variables[name] = shell_words.expand(word, self)
        return {"arg": {"name": name, "value": word}}

    def _word_for_arg(self, name: str, default: str | None) -> str | None:
        if name in self.build_args:
            return shell_words.quote(self.build_args[name])
        if default is None and self.outer is not None:
            inherited = self.outer.get(name)
            if inherited is not None and inherited != self.get(name):
                return shell_words.quote(inherited)
        return default


def _assignments(instruction: Instruction) -> list[list[str]]:
    items = instruction.words
    if "=" not in items[0]:  # The older form: ENV NAME the rest of the line.
        pairs = [instruction.text.split(maxsplit=1)]
    else:
        pairs = [item.split("=", 1) for item in items]
    for pair in pairs:
        if len(pair) < 2:
            raise InvalidRequestError(f"ENV takes NAME=VALUE, and {pair[0]} has no value")
    return pairs
