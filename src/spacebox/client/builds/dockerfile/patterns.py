"""Docker's wildcards, for the sources of a COPY and for .dockerignore."""

import posixpath
import re
from dataclasses import dataclass

from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.model.errors import InvalidRequestError

_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)
_CLASS_ITEM = re.compile(r"(\\.|[^\\-])(?:-(\\.|[^\\-]))?", re.DOTALL)


def has_wildcards(text: str) -> bool:
    return any(character in text for character in "*?[")


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for one component of a path, in which ** is the same as *."""
    tokens = _TOKEN.findall(pattern)
    return re.compile("".join(_regex("*" if each == "**" else each) for each in tokens), re.DOTALL)


def _path_pattern(pattern: str) -> re.Pattern[str]:
    tokens = _TOKEN.findall(pattern)
    parts = [_regex(token) for token in tokens]
    if tokens[-1].startswith("**"):
        parts[-1] = ".*"
    # Docker matches `**name` to any path that ends in `name`, if `name` has no wildcards.
    if tokens[0] == "**" and not has_wildcards(pattern[2:]) and "\\" not in pattern:
        parts[0] = ".*"
    return re.compile("".join(parts), re.DOTALL)


def _regex(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*/)?"
    if token in ("*", "?"):
        return "[^/]*" if token == "*" else "[^/]"
    if token in ("[", "\\"):
        raise InvalidRequestError(f"a pattern has a {token} that is not finished")
    return _character_class(token) if token[0] == "[" else re.escape(token[-1])


def _character_class(token: str) -> str:
    negation = "^" if token[1] == "^" else ""
    inside = token[1 + len(negation) : -1]
    ranges = [(low[-1], (high or low)[-1]) for low, high in _CLASS_ITEM.findall(inside)]
    if not ranges or _CLASS_ITEM.sub("", inside) or any(low > high for low, high in ranges):
        raise InvalidRequestError(f"{token} is not a valid set of characters")
    return f"[{negation}{''.join('-'.join(map(re.escape, each)) for each in ranges)}]"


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
    text = line.removeprefix("!").strip()
    if not text:
        raise InvalidRequestError("a ! needs a pattern after it")
    text = posixpath.normpath(text).lstrip("/") or "."
    pattern, parts, leading = _path_pattern(text), text.split("/"), []
    for part in parts:
        if any(sign in part for sign in ("**", "[", "\\")):
            break
        leading.append(name_pattern(part))
    return _Rule(
        pattern=pattern,
        is_exception=line.startswith("!"),
        leading=leading,
        any_depth=len(leading) < len(parts),
    )


# The indexes of the rules that matched a path or a directory above it.
Matches = frozenset[int]


class IgnoreRules:
    def __init__(self, source: SourceFile) -> None:
        self.name = source.name
        self._rules: list[_Rule] = []
        for number, line in enumerate(source.lines, 1):
            if line.strip() and not line.startswith("#"):
                with source.errors_at(number):
                    self._rules.append(_rule(line.strip()))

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
