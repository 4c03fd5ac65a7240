"""Expands quotes and variables in a Dockerfile's words, with limits for untrusted input."""

import re
from collections.abc import Mapping

from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.command_limits import MAX_ARGUMENT_BYTES

MAX_LENGTH = MAX_ARGUMENT_BYTES
MAX_DEPTH = 32
# Counted in characters copied or compared. It limits one word to a fraction of a second.
_MAX_WORK = 1 << 24
_COMPILING_WORK = 256

_NAME = re.compile(r"\d+|[@*#?$!-]|\w*")
_OPERATOR = re.compile(r"\}|:?[-+?]|##?|%%?|//?")
_ORDINARY = re.compile(r"""[^$'"\\}/]+""")
_PATTERN_TOKEN = re.compile(r"\\?.", re.DOTALL)


def expand(word: str, variables: Mapping[str, str]) -> str:
    """Expand quotes and variables. An unset variable is empty."""
    return _Reader(word, variables, quotes=True).until("")


def expand_heredoc(text: str, variables: Mapping[str, str]) -> str:
    """Like `expand`, but quotes are ordinary characters."""
    return _Reader(text, variables, quotes=False).until("")


def quote(text: str) -> str:
    """Escape `text` so that it expands to itself."""
    return re.sub(r"""[$'"\\]""", r"\\\g<0>", text)


class _Reader:
    def __init__(self, word: str, variables: Mapping[str, str], *, quotes: bool) -> None:
        self._word = word
        self._variables = variables
        self._quotes = quotes
        self._at = self._depth = self._work = 0
        if len(word) > 2 * MAX_LENGTH:  # `quote` may double the length.
            raise self._error("it is too long")

    def until(self, closer: str, *, keep_escapes: bool = False) -> str:
        parts, length = [], 0
        while (character := self._take()) != closer:
            if not character:
                raise self._error(f"a closing {closer} is missing")
            parts.append(self._part(character, closer == '"', keep_escapes))
            length += len(parts[-1])
            self._check_length(length)
        self._spend(length)
        return "".join(parts)

    def _part(self, first: str, double_quoted: bool, keep_escapes: bool) -> str:
        if first == "$":
            return self._substitution()
        if first == "\\":
            if double_quoted and not self._word.startswith(('"', "$", "\\"), self._at):
                return first
            return (first if keep_escapes else "") + self._take()
        if self._quotes and not double_quoted:
            if first == '"':
                return self.until('"', keep_escapes=keep_escapes)
            if first == "'":
                return self._single_quoted()
        return first + self._match(_ORDINARY)

    def _single_quoted(self) -> str:
        start, end = self._at, self._word.find("'", self._at)
        if end < 0:
            raise self._error("a closing ' is missing")
        self._at = end + 1
        return self._word[start:end]

    def _substitution(self) -> str:
        if not self._word.startswith("{", self._at):
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._at += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not name or not operator:
            raise self._error("a ${ must have a name, and then } or one of :- - :+ + :? ? # % /")
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"variables are nested more than {MAX_DEPTH} deep")
        result = self._operate(name, operator)
        self._depth -= 1
        return result

    def _operate(self, name: str, operator: str) -> str:
        found = self._variables.get(name)
        value = found or ""
        if operator == "}":
            return value
        if operator[0] == "/":
            return self._replace(value, everywhere=operator == "//")
        if operator[0] in "#%":
            return self._trim(value, from_end=operator[0] == "%", longest=len(operator) == 2)
        operand = self.until("}")
        absent = not value if operator[0] == ":" else found is None
        if operator[-1] == "+":
            return "" if absent else operand
        if absent and operator[-1] == "?":
            raise InvalidRequestError(f"{name[:128]}: {operand[:512] or 'it must have a value'}")
        return operand if absent else value

    def _trim(self, value: str, *, from_end: bool, longest: bool) -> str:
        step = -1 if from_end else 1
        pieces = _pieces(self._pattern("}", value)[::step])
        value = value[::step]
        head = pieces[0].match(value)
        end = _end_of(pieces[1:], value, head.end(), longest=longest) if head else None
        return value[end:][::step]

    def _replace(self, value: str, *, everywhere: bool) -> str:
        first, *rest = _pieces(self._pattern("/", value))
        replacement = self.until("}", keep_escapes=True)
        if everywhere and not rest:
            kept = first.split(value)
            self._spend(16 * len(kept))
            self._check_length(sum(map(len, kept)) + len(replacement) * (len(kept) - 1))
            return replacement.join(kept)
        # A star is greedy, so a pattern that has one can't match twice.
        head = first.search(value)
        end = _end_of(rest, value, head.end(), longest=True) if head else None
        if head is None or end is None:
            return value
        return value[: head.start()] + replacement + value[end:]

    def _pattern(self, closer: str, value: str) -> list[str]:
        text = self.until(closer, keep_escapes=True)
        self._spend((len(value) + _COMPILING_WORK) * (len(text) + 1))
        tokens = _PATTERN_TOKEN.findall(text)
        if any(token[0] == "\\" and token[1:] not in {*"*?\\/}"} for token in tokens):
            raise self._error("in a pattern, a backslash must come before one of * ? \\ / }")
        return tokens

    def _take(self) -> str:
        character = self._word[self._at : self._at + 1]
        self._at += len(character)
        return character

    def _match(self, pattern: re.Pattern[str]) -> str:
        text = found[0] if (found := pattern.match(self._word, self._at)) else ""
        self._at += len(text)
        return text

    def _check_length(self, length: int) -> None:
        if length > MAX_LENGTH:
            raise self._error(f"it expands to more than {MAX_LENGTH} characters")

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise self._error("it takes too much work to expand")

    def _error(self, reason: str) -> InvalidRequestError:
        shown = self._word if len(self._word) <= 60 else f"{self._word[:57]}..."
        return InvalidRequestError(f"in {shown!r}, {reason}")


def _pieces(tokens: list[str]) -> list[re.Pattern[str]]:
    """Split a pattern at its stars. Each piece has a fixed width, so none backtracks."""
    pieces = [""]
    for token in tokens:
        if token == "*":
            pieces.append("")
        else:
            pieces[-1] += "." if token == "?" else re.escape(token[-1])
    return [re.compile(piece, re.DOTALL) for piece in pieces]


def _end_of(pieces: list[re.Pattern[str]], value: str, at: int, *, longest: bool) -> int | None:
    """Match the pieces from `at`, each preceded by a star, and return where the match ends."""
    for index, piece in enumerate(pieces, 1):
        if longest and index == len(pieces):
            found = re.compile(f".*{piece.pattern}", re.DOTALL).match(value, at)
        else:
            found = piece.search(value, at)
        if found is None:
            return None
        at = found.end()
    return at
