"""Splits a Dockerfile into instructions."""

import difflib
import json
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.model.errors import InvalidRequestError

_COPY_FLAGS = ("chown", "chmod", "link", "exclude")
_FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "ADD": (*_COPY_FLAGS, "checksum", "keep-git-dir", "unpack"),
    "COPY": (*_COPY_FLAGS, "from", "parents"),
    "RUN": ("mount", "network", "security"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ARG", "CMD", "ENTRYPOINT", "ENV", "ONBUILD", "SHELL", "USER", "WORKDIR"), ()),
    **dict.fromkeys(("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"), ()),
}
_SWITCHES = ("link", "parents", "keep-git-dir", "unpack")
_REPEATABLE = ("mount", "exclude")
# Their text goes to a shell or a program as it is, so `# escape` does not apply to it.
_VERBATIM = ("RUN", "CMD", "ENTRYPOINT", "HEALTHCHECK", "SHELL", "ONBUILD")

_DIRECTIVE = re.compile(r"#\s*(syntax|check|escape)\s*=\s*(\S.*)", re.IGNORECASE)
_WORD_PART = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\S"""
_WORD = re.compile(rf"(?:{_WORD_PART})+")
_WORD_OR_OPENER = re.compile(rf"(?:<<[ \t]*|{_WORD_PART})+")
_OPENER = re.compile(r"\d*<<(-?)\s*([^<\s][^<]*)")
_BACKTICK_PART = re.compile(r'''`.?|'[^']*'|\\|"(?:`.|[^"`])*"''')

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
    # The values of the flags that may be given more than once.
    repeated: dict[str, list[str]] = field(default_factory=dict)

    def switch(self, name: str, *, default: bool = False) -> bool:
        return self.flags[name] == "true" if name in self.flags else default

    @property
    def words(self) -> list[str]:
        """The words of `text`, with their quotes."""
        return (_WORD_OR_OPENER if self.heredocs else _WORD).findall(self.text)

    @property
    def text_with_heredocs(self) -> str:
        return self.text + "".join(f"\n{each.as_written}{each.name}" for each in self.heredocs)


def parse(source: SourceFile) -> list[Instruction]:
    """Return the instructions that can be read. `source` notes what is wrong with any."""
    escape, instructions = _escape_character(source), []
    lines = enumerate(source.lines, 1)
    for number, line in lines:
        if _has_content(line):
            with source.checking(number):
                text = _join_continuations(line, lines, escape)
                instructions.append(_instruction(source, number, text, lines, escape))
    return instructions


def closest(word: str, choices: Collection[str], prefix: str = "") -> str:
    """Return the way out for a misspelt word."""
    if found := difflib.get_close_matches(word, choices, 1):
        return f"did you mean {prefix}{found[0]}?"
    listed = ", ".join(prefix + each for each in choices)
    return f"remove it, or use one of {listed}" if choices else "remove it"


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


def _escape_character(source: SourceFile) -> str:
    for number, line in enumerate(source.lines, 1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        if directive[1].lower() == "escape":
            if directive[2] not in ("\\", "`"):
                raise source.error(number, "the escape character must be \\ or `")
            return directive[2]
    return "\\"


def _has_content(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _join_continuations(line: str, lines: _Lines, escape: str) -> str:
    parts = []
    while (trimmed := line.rstrip(" \t")).endswith(escape) and not trimmed.endswith(escape * 2):
        parts.append(trimmed[:-1])
        line = next((line for _, line in lines if _has_content(line)), "")
    if not (text := "".join([*parts, line]).strip()):
        raise InvalidRequestError(f"a {escape} continues nothing; remove it")
    return text


def _instruction(
    source: SourceFile, line: int, whole: str, lines: _Lines, escape: str
) -> Instruction:
    first, text = [*whole.split(maxsplit=1), ""][:2]
    if (keyword := first.upper()) not in _FLAGS:
        shown = keyword[:40] if keyword.isprintable() else ascii(keyword[:40])
        raise InvalidRequestError(f"{shown} is no instruction; {closest(shown, _FLAGS)}")
    label = " ".join(f"line {line}: {keyword} {text}".split())[: limits.MAX_LABEL_LENGTH]
    if escape != "\\" and keyword not in _VERBATIM and not json_form(text):
        text = _with_backslashes(text)
    flags: dict[str, str] = {}
    repeated: dict[str, list[str]] = {}
    while text.startswith("--") and (word := _WORD.match(text)):
        text = text[word.end() :].lstrip()
        if word[0] == "--":
            break
        with source.checking(line):
            name, value = _flag(keyword, word[0])
            if name in _REPEATABLE:
                repeated.setdefault(name, []).append(value)
            elif name in flags:
                raise InvalidRequestError(f"--{name} is given twice; remove one")
            else:
                flags[name] = value
    if not text:
        raise InvalidRequestError(f"{keyword} needs an argument")
    heredocs = _heredocs(text.split()[0].upper() if keyword == "ONBUILD" else keyword, text, lines)
    return Instruction(line, label, keyword, flags, text, heredocs, repeated)


def _flag(keyword: str, word: str) -> tuple[str, str]:
    name, equals, value = word[2:].partition("=")
    if name not in _FLAGS[keyword]:
        fix = closest(name[:40], _FLAGS[keyword], "--")
        raise InvalidRequestError(f"{keyword} --{name[:40]} is not supported; {fix}")
    if name in _SWITCHES:
        if (value := value.lower() if equals else "true") not in ("true", "false"):
            raise InvalidRequestError(f"--{name} must be true or false")
    elif not value:
        raise InvalidRequestError(f"--{name} needs a value, as in --{name}=VALUE")
    return name, value


def _with_backslashes(text: str) -> str:
    """Rewrite words whose escape character is a backtick."""

    def rewrite(part: re.Match[str]) -> str:
        if part[0][0] == '"':
            inside = re.sub(r'`(["$`])|\\', lambda each: f"\\{each[1] or each[0]}", part[0])
            return inside.replace("\\`", "`")
        return {"`": f"\\{part[0][1:]}", "\\": "\\\\"}.get(part[0][0], part[0])

    return _BACKTICK_PART.sub(rewrite, text)


def _heredocs(keyword: str, text: str, lines: _Lines) -> tuple[Heredoc, ...]:
    if keyword not in ("RUN", "COPY", "ADD") or json_form(text):
        return ()
    openers = map(_OPENER.fullmatch, _WORD_OR_OPENER.findall(text))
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
