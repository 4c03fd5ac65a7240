"""Splits a Dockerfile into instructions.

dockerfile-parse doesn't support heredocs, and would read their lines as instructions. So it gets
one instruction at a time, and we consume that instruction's heredocs before the next.
"""

import io
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dockerfile_parse import DockerfileParser

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.model.errors import InvalidRequestError

_FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "ADD": ("chown", "chmod", "link"),
    "COPY": ("chown", "chmod", "link", "from"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ARG", "CMD", "ENTRYPOINT", "ENV", "RUN", "SHELL", "USER", "WORKDIR"), ()),
    **dict.fromkeys(("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"), ()),
}

_DIRECTIVE = re.compile(r"#\s*(syntax|check|escape)\s*=\s*(\S.*)", re.IGNORECASE)
_WORD_PART = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\S"""
_WORD = re.compile(rf"(?:{_WORD_PART})+")
_WORD_OR_OPENER = re.compile(rf"(?:<<[ \t]*|{_WORD_PART})+")
_OPENER = re.compile(r"\d*<<(-?)\s*([^<\s][^<]*)")
# Appended to each instruction, since the library would drop one that ends in a backslash.
_END = "\0"

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Heredoc:
    opener: str
    name: str
    as_written: str
    quoted: bool
    strips_tabs: bool

    @property
    def text(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.as_written) if self.strips_tabs else self.as_written


@dataclass(frozen=True)
class Instruction:
    line: int
    label: str
    keyword: str
    flags: dict[str, str]
    # What follows the flags.
    text: str
    heredocs: tuple[Heredoc, ...] = ()

    @property
    def words(self) -> list[str]:
        """The words of `text`, with their quotes."""
        return (_WORD_OR_OPENER if self.heredocs else _WORD).findall(self.text)


def parse(source: SourceFile) -> list[Instruction]:
    _check_directives(source)
    instructions = []
    lines = enumerate(source.lines, 1)
    for number, line in lines:
        if _has_content(line):
            with source.errors_at(number):
                instruction = _instruction(number, *_join_continuations(line, lines))
                instructions.append(replace(instruction, heredocs=_heredocs(instruction, lines)))
    return instructions


def json_form(text: str) -> list[str] | None:
    """Parse a JSON array, or return None for other text, such as the shell's `[ -f x ]`."""
    try:
        items = json.loads(text) if text.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    if items is None:
        return None
    if not all(isinstance(item, str) for item in items):
        raise InvalidRequestError("the JSON form takes only strings")
    limits.check_count(items, limits.MAX_ARGUMENTS, "arguments")
    return [limits.checked_text(item, "an argument") for item in items]


def _check_directives(source: SourceFile) -> None:
    for number, line in enumerate(source.lines, 1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            return
        if directive[1].lower() == "escape" and directive[2] != "\\":
            raise source.error(number, "only a backslash is supported as the escape character")


def _has_content(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _continues(line: str) -> bool:
    line = line.rstrip(" \t")
    return line.endswith("\\") and not line.endswith("\\\\")


def _join_continuations(first: str, lines: _Lines) -> tuple[str, str]:
    parts = [first]
    while _continues(parts[-1]):
        following = next((line for _, line in lines if _has_content(line)), "")
        if len(parts[0].split(maxsplit=1)) == 1:  # The library would keep this backslash.
            parts[0] = parts[0].rstrip()[:-1] + following
        else:
            parts.append(following)
    text = "\n".join(parts) + f" {_END}"
    found = DockerfileParser(fileobj=io.BytesIO(text.encode()), env_replace=False).structure
    if not found:
        raise InvalidRequestError("a backslash continues nothing")
    return found[0]["instruction"], found[0]["value"].removesuffix(_END).strip()


def _instruction(line: int, keyword: str, text: str) -> Instruction:
    if keyword not in _FLAGS:
        shown = keyword[:40] if keyword.isprintable() else ascii(keyword[:40])
        raise InvalidRequestError(f"{shown} is not supported")
    label = " ".join(f"line {line}: {keyword} {text}".split())[: limits.MAX_LABEL_LENGTH]
    flags: dict[str, str] = {}
    while text.startswith("--") and (word := _WORD.match(text)):
        text = text[word.end() :].lstrip()
        if word[0] == "--":
            break
        name, equals, value = word[0][2:].partition("=")
        if name not in _FLAGS[keyword]:
            raise InvalidRequestError(f"{keyword} --{name} is not supported")
        if name in flags:
            raise InvalidRequestError(f"--{name} is given twice")
        if name == "link" and equals and value.lower() not in ("true", "false"):
            raise InvalidRequestError("--link must be true or false")
        if name != "link" and not value:
            raise InvalidRequestError(f"--{name} needs a value, as in --{name}=VALUE")
        flags[name] = value
    if not text:
        raise InvalidRequestError(f"{keyword} needs an argument")
    return Instruction(line=line, label=label, keyword=keyword, flags=flags, text=text)


def _heredocs(instruction: Instruction, lines: _Lines) -> tuple[Heredoc, ...]:
    if instruction.keyword not in ("RUN", "COPY", "ADD") or json_form(instruction.text):
        return ()
    openers = map(_OPENER.fullmatch, _WORD_OR_OPENER.findall(instruction.text))
    return tuple(_heredoc(opener, lines) for opener in openers if opener)


def _heredoc(opener: re.Match[str], lines: _Lines) -> Heredoc:
    strips_tabs, delimiter = bool(opener[1]), opener[2]
    try:
        (name,) = shlex.split(delimiter)
    except ValueError:
        raise InvalidRequestError(f"{delimiter} can't name a heredoc") from None
    body: list[str] = []
    for _, line in lines:
        if (line.lstrip("\t") if strips_tabs else line) == name:
            quoted = "'" in delimiter or '"' in delimiter
            return Heredoc(
                opener=opener[0],
                name=name,
                as_written="".join(body),
                quoted=quoted,
                strips_tabs=strips_tabs,
            )
        body.append(f"{line}\n")
    raise InvalidRequestError(f"the heredoc has no end: no later line is exactly {name}")
