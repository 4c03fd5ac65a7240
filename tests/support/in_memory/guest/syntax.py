"""Parses a small part of the shell's language into tuples, which can be saved with the guest.

It knows `;`, `&&`, `||`, `while`, `for`, `>`, `>>`, `>&2`, quotes, `$NAME` and `$(...)`.
"""

import re

SUBSTITUTION = r"\$\([^()]*\)|\$\{\w+\}|\$\w+|\$\?"
_TOKEN = re.compile(
    rf"""&&|\|\||>&2|2?>>?|[;\n]|(?:'[^']*'|"[^"]*"|{SUBSTITUTION}|[^\s;&|<>()'"`\\])+|\S"""
)
_SEPARATORS = (";", "\n")
_REDIRECTS = (">", ">>", "2>", "2>>")
_UNKNOWN = {*"&|<()'\"`\\{", "if", "case", "until"}


class NotModelledError(Exception):
    pass


def parse(script):
    tokens = _TOKEN.findall(script)
    return _sequence(tokens, None)


def _sequence(tokens, end):
    steps = []
    while tokens:
        token = tokens[0]
        if token in (*_SEPARATORS, end, "&&", "||"):
            del tokens[0]
        if token == end:
            return steps
        if token in ("&&", "||"):
            steps.append(("if", token == "&&", [_command(tokens)]))
        elif token not in _SEPARATORS:
            steps.append(_command(tokens))
    if end:
        raise NotModelledError(f"a loop without `{end}`")
    return steps


def _command(tokens):
    if not tokens or tokens[0] in _UNKNOWN:
        raise NotModelledError(f"`{tokens[0]}`" if tokens else "a missing command")
    if tokens[0] == "while":
        del tokens[0]
        return "while", _sequence(tokens, "do"), _sequence(tokens, "done")
    if tokens[0] == "for":
        _, (_, name, _, *words), _ = _simple(tokens)
        _sequence(tokens, "do")
        return "for", name, words, _sequence(tokens, "done")
    return _simple(tokens)


def _simple(tokens):
    words, redirects = [], []
    while tokens and tokens[0] not in (*_SEPARATORS, "&&", "||"):
        token = tokens.pop(0)
        if token in _REDIRECTS and tokens:
            redirects.append((token, tokens.pop(0)))
        elif token == ">&2":
            redirects.append((token, ""))
        elif len(token) == 1 and token in _UNKNOWN:
            raise NotModelledError(f"`{token}`")
        else:
            words.append(token)
    return "run", words, redirects
