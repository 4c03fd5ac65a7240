"""Applies file modes, which the host has checked, as chmod takes them: `755`, or `u+x,go=rX`."""

import re

_CLAUSE = re.compile(r"([ugoa]*)([^,]+)")
_ACTION = re.compile(r"([-+=])([^-+=]*)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def apply(text: str, mode: int, *, is_directory: bool) -> int:
    """Return what `mode` becomes. As in BuildKit, no umask applies."""
    if text.isdigit():
        return int(text, 8)
    for who, actions in _CLAUSE.findall(text):
        affected = sum(_WHO[each] for each in ({"a"} if "a" in who or not who else set(who)))
        for operator, letters in _ACTION.findall(actions):
            bits = _bits(letters, mode, is_directory) & affected
            kept = mode & ~affected if operator == "=" else mode
            mode = kept & ~bits if operator == "-" else kept | bits
    return mode


def _bits(letters: str, mode: int, is_directory: bool) -> int:
    if letters in _SHIFTS:  # A copy of that class's permissions.
        return (mode >> _SHIFTS[letters] & 0o7) * 0o111
    letters = letters.replace("X", "x" if is_directory or mode & 0o111 else "")
    return sum(_BITS[each] for each in set(letters))
