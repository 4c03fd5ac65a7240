"""Replaces a sandbox's long id in a request's URL, so that every route sees the plain one."""

import re
from urllib.parse import parse_qsl, urlencode

from starlette.types import Scope

from spacebox.control.sandboxes.long_ids import LongIds

_IN_PATH = re.compile(r"((?:/v[12])?/sandboxes/)(sbx-[^/:]+)(.*)", re.DOTALL)
# Other parameters, such as a file's path, are the caller's own text.
_PARAMETERS = {"sandbox_id", "sandboxID", "nextToken", "search"}


def use_plain_ids(scope: Scope, long_ids: LongIds) -> None:
    if match := _IN_PATH.fullmatch(scope["path"]):
        scope["path"] = match[1] + long_ids.plain(match[2]) + match[3]
    if b"=sbx-" in scope["query_string"]:
        # Latin-1 keeps every byte of the other parameters.
        query = scope["query_string"].decode("latin-1")
        pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
        plain = [(k, long_ids.plain(value) if k in _PARAMETERS else value) for k, value in pairs]
        if plain != pairs:
            scope["query_string"] = urlencode(plain, encoding="latin-1").encode()
