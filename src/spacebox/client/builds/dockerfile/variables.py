"""Translates ARG and ENV, and tracks which values are known without the base image."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.syntax import Instruction
from spacebox.model.errors import InvalidRequestError
from spacebox.util import shell_words

# The server defines these for every step. None is a value that only the server knows.
_PLATFORM: dict[str, str | None] = {
    "BUILDOS": "linux",
    "TARGETOS": "linux",
    **dict.fromkeys(("BUILDARCH", "BUILDPLATFORM", "TARGETARCH", "TARGETPLATFORM")),
}


class _AnyVariable(UserDict[str, str]):
    def get(self, key: str, default: Any = None) -> str:
        return "x"


def checked_syntax(word: str) -> str:
    """Check a word's quotes and braces, and return it unexpanded for the server to expand."""
    shell_words.expand(word, _AnyVariable())
    return word


@dataclass
class Scope(Mapping[str, str]):
    """The variables before the first FROM, or those of a stage. Reading an unknown one raises."""

    build_args: Mapping[str, str]
    outer: "Scope | None" = None
    # Whether an image or a template may have set any other variable.
    has_base: bool = False
    args: dict[str, str | None] = field(default_factory=lambda: dict(_PLATFORM))
    env: dict[str, str | None] = field(default_factory=dict)
    declared: set[str] = field(default_factory=set)

    @classmethod
    def outermost(cls, build_args: Mapping[str, str]) -> "Scope":
        """Return the scope before the first FROM, where the platform's variables need no ARG."""
        given = {name: build_args[name] for name in _PLATFORM if name in build_args}
        return cls(build_args, args=_PLATFORM | given, declared=set(given))

    def __getitem__(self, name: str) -> str:
        for values in (self.env, self.args):
            if name in values:
                if (value := values[name]) is None:
                    raise _unknown(name)
                return value
        if self.has_base and name not in self.declared:
            raise _unknown(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.args | self.env)

    def __len__(self) -> int:
        return len(self.args | self.env)

    def for_first_stage(self, *, has_base: bool) -> "Scope":
        return Scope(self.build_args, outer=self, has_base=has_base, env={"PATH": None})

    def for_child_stage(self) -> "Scope":
        return replace(self, args=dict(self.args), env=dict(self.env), declared=set(self.declared))

    def declare(self, instruction: Instruction) -> list[dict[str, Any]]:
        steps = []
        for item in instruction.words:
            name, equals, default = item.partition("=")
            limits.checked_word(name, "an ARG's name", limits.MAX_NAME_BYTES)
            word = self._word_for_arg(name, default if equals else None)
            if word is not None:
                self.args[name] = self._if_known(word)
                steps.append({"arg": {"name": name, "value": word}})
            self.declared.add(name)
        return steps

    def assign(self, instruction: Instruction) -> list[dict[str, Any]]:
        assigned = {}
        for key, word in _assignments(instruction):
            name = shell_words.expand(key, self)
            if "=" in limits.checked_word(name, "an ENV's name", limits.MAX_NAME_BYTES):
                raise InvalidRequestError(f"{name} can't name a variable")
            assigned[name] = checked_syntax(limits.checked_text(word, f"the value of {name}"))
        limits.check_count(assigned, limits.MAX_VARIABLES, "variables in one ENV")
        self.env |= {name: self._if_known(word) for name, word in assigned.items()}
        return [{"env": {"vars": assigned}}]

    def _word_for_arg(self, name: str, default: str | None) -> str | None:
        if name in self.build_args:
            word = shell_words.quote(self.build_args[name])
        elif default is not None:
            word = default
        elif self.outer is not None and self.outer._is_overridden(name):
            word = shell_words.quote(self.outer[name])
        else:
            return None
        return checked_syntax(limits.checked_text(word, f"the value of {name}"))

    def _is_overridden(self, name: str) -> bool:
        """Return whether an ARG has a value other than the one that the server predefines."""
        return name in self.args and (name, self.args[name]) not in _PLATFORM.items()

    def _if_known(self, word: str) -> str | None:
        try:
            return shell_words.expand(word, self)
        except InvalidRequestError:
            return None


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


def _unknown(name: str) -> InvalidRequestError:
    fix = "declare it with ARG and give it as a build argument"
    if name not in _PLATFORM:
        fix = "give it a plain value with ARG or ENV"
    return InvalidRequestError(
        f"${name} is needed before the build starts, but it depends on the server or the base"
        f" image; {fix}"
    )
