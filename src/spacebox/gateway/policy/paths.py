"""Decides whether a request's path is under a prefix, however the server may interpret it."""

import functools
import re
import unicodedata
from urllib.parse import unquote

from spacebox.gateway.policy.errors import DeniedError

MAX_RULED_PATH = 8192
_DECODINGS = 3
_SUSPECT = re.compile(r"[\x00-\x1f\x7f\ufffd]|%[0-9A-Fa-f]{2}|%u")


@functools.lru_cache(16)  # Each rule of a policy may call this for the same path.
def lenient_segments(path: str) -> list[str]:
    """Split the path as the most lenient server would. Denies a path that could escape a prefix."""
    if len(path) > MAX_RULED_PATH:
        raise DeniedError("ambiguous_path", "the path is too long, and a path rule applies here")
    for _ in range(_DECODINGS):
        path = unicodedata.normalize("NFKC", unquote(path))
    segments = [each.partition(";")[0].strip() for each in re.split(r"[/\\]", path.casefold())]
    if _SUSPECT.search(path) or any(re.fullmatch(r"\.[. ]*([?#].*)?", each) for each in segments):
        message = "the path has a dot segment or an odd encoding, and a path rule applies here"
        raise DeniedError("ambiguous_path", message)
    return [each.rstrip(". ") for each in segments if each]


def surely_under(prefix: str, path: str) -> bool:
    """Match strictly, for allow rules. /v1 covers /v1 and /v1/x, but not /v10."""
    lenient_segments(path)
    return path == prefix or path.startswith(prefix if prefix.endswith("/") else f"{prefix}/")


def possibly_under(prefix: str, path: str) -> bool:
    """Match leniently, for deny rules."""
    wanted = [each.rstrip(".") for each in prefix.casefold().split("/") if each]
    return lenient_segments(path)[: len(wanted)] == wanted
