"""Checks a file mode as chmod takes it: `755`, or `u+x,go=rX`."""

import re

from spacebox.model.errors import InvalidRequestError

_OCTAL = re.compile(r"0*[0-7]{1,4}")
_CLAUSE = re.compile(r"[ugoa]*(?:[-+=](?:[ugo]|[rwxXst]*))+")


def check(mode: str) -> None:
    if not (_OCTAL.fullmatch(mode) or all(map(_CLAUSE.fullmatch, mode.split(",")))):
        raise InvalidRequestError(f"{mode[:40]} is not a mode; write it in octal, or as in u+x")
