"""Compiles Docker's wildcards for paths."""

import posixpath
import re

from spacebox.model.errors import InvalidRequestError

_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)
_CLASS_ITEM = re.compile(r"(\\.|[^\\-])(?:-(\\.|[^\\-]))?", re.DOTALL)


def has_wildcards(text: str) -> bool:
    return any(character in text for character in "*?[")


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for one component of a path, in which ** is the same as *."""
    tokens = _TOKEN.findall(pattern)
    return re.compile("".join(_regex("*" if each == "**" else each) for each in tokens), re.DOTALL)


def path_pattern(pattern: str) -> re.Pattern[str]:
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


def parse_rule(line: str) -> tuple[str, bool]:
    """Return the pattern of a line of .dockerignore, and whether it is an exception."""
    if not (text := line.removeprefix("!").strip()):
        raise InvalidRequestError("a ! needs a pattern after it")
    return posixpath.normpath(text).lstrip("/") or ".", line.startswith("!")


def split_at_pivot(source: str) -> tuple[str, str]:
    """For COPY --parents: the directory before any `/./`, and the path below it that is kept."""
    top, pivot, below = source.partition("/./")
    top, below = (top, below) if pivot else ("", source)
    return posixpath.normpath(f"/{top.lstrip('/')}"), posixpath.normpath(f"/{below}").lstrip("/")
