"""The rules of .dockerignore, and of COPY --exclude."""

import re
from dataclasses import dataclass
from typing import Self

from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.util.path_patterns import name_pattern, parse_rule, path_pattern


@dataclass(frozen=True)
class _Rule:
    pattern: re.Pattern[str]
    is_exception: bool
    # Patterns for its leading components, up to the first that could match across a slash.
    leading: list[re.Pattern[str]]
    any_depth: bool

    def may_match_below(self, directory: list[str]) -> bool:
        if not self.any_depth and len(self.leading) <= len(directory):
            return False
        return all(map(re.Pattern.fullmatch, self.leading, directory))


def _rule(line: str) -> _Rule:
    text, is_exception = parse_rule(line)
    pattern, parts, leading = path_pattern(text), text.split("/"), []
    for part in parts:
        if any(sign in part for sign in ("**", "[", "\\")):
            break
        leading.append(name_pattern(part))
    return _Rule(
        pattern=pattern,
        is_exception=is_exception,
        leading=leading,
        any_depth=len(leading) < len(parts),
    )


# The indexes of the rules that matched a path or a directory above it.
Matches = frozenset[int]


class IgnoreRules:
    def __init__(self, name: str, rules: list[_Rule]) -> None:
        self.name = name
        self._rules = rules

    @classmethod
    def of_file(cls, source: SourceFile) -> Self:
        rules = []
        for number, line in enumerate(source.lines, 1):
            if line.strip() and not line.startswith("#"):
                with source.checking(number):
                    rules.append(_rule(line.strip()))
        source.raise_refusals()
        return cls(source.name, rules)

    @classmethod
    def of_flags(cls, patterns: list[str]) -> Self:
        return cls("--exclude", list(map(_rule, patterns)))

    def matches_along(self, path: str) -> Matches:
        """Return the rules that match `path`, or a directory above it."""
        matches: Matches = frozenset()
        parts = path.split("/") if path != "." else []
        for depth in range(len(parts)):
            matches = self.matches("/".join(parts[: depth + 1]), matches)
        return matches

    def excludes(self, path: str) -> bool:
        return bool(self._rules) and self.ignores(self.matches_along(path))

    def matches(self, path: str, parent_matches: Matches) -> Matches:
        """Return the matching rules. As in BuildKit, skip those that can't change the verdict."""
        found, ignored = set(parent_matches), False
        for index, rule in enumerate(self._rules):
            if index in found or (rule.is_exception == ignored and rule.pattern.fullmatch(path)):
                found.add(index)
                ignored = not rule.is_exception
        return frozenset(found)

    def ignores(self, matches: Matches) -> bool:
        return bool(matches) and not self._rules[max(matches)].is_exception

    def ignores_all_below(self, directory: str, matches: Matches) -> bool:
        return self.ignores(matches) and not any(
            rule.is_exception and rule.may_match_below(directory.split("/"))
            for rule in self._rules[max(matches) + 1 :]
        )
