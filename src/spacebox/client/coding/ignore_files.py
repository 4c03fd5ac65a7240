"""Rewrites the ignore files that git can read and ripgrep can't.

ripgrep misses the first rule after a byte order mark, and all rules from a line that is not UTF-8.
"""

import codecs
import posixpath
import re
from pathlib import PurePosixPath

# A later one overrides an earlier one.
_NAMES = (".git/info/exclude", ".gitignore", ".ignore")
_PATH_AND_LINE = re.compile(rb"([^\0]*)\0([^\n]*)\n")
_WILDCARD = re.compile(r"[*?\[\]{}\\]")


def listing_arguments(directory: str) -> list[str]:
    """Make ripgrep, run in `directory`, print the ignore files that apply to it, as they are."""
    above = [str(parent / name) for parent in PurePosixPath(directory).parents for name in _NAMES]
    return [
        *("--encoding=none", "--text", "--null", "--with-filename", "--no-messages", "--regexp=^"),
        *("--glob=.gitignore", "--glob=.ignore", "./", "./.git/info/exclude", *above),
    ]


def rewritten(directory: str, listing: bytes) -> str | None:
    """Return all their rules as one file for the root directory, or None if there is no need."""
    lines = _PATH_AND_LINE.findall(listing)
    if not any(_is_misread(line) for _, line in lines):
        return None
    rules = []
    for path, line in lines:
        file = posixpath.join(directory, path.decode(errors="replace").removeprefix("./"))
        kind, name = next(each for each in enumerate(_NAMES) if file.endswith(f"/{each[1]}"))
        rule = line.decode("utf-8-sig", errors="replace").removesuffix("\r")
        if rule.strip() and not rule.startswith("#"):
            parent = file.removesuffix(name)
            rules.append(((kind, parent.count("/")), _from_root(parent, rule)))
    return "".join(f"{rule}\n" for _, rule in sorted(rules, key=lambda each: each[0]))


def _is_misread(line: bytes) -> bool:
    return line.startswith(codecs.BOM_UTF8) or line.decode(errors="ignore").encode() != line


def _from_root(parent: str, rule: str) -> str:
    negation, pattern = "!" if rule.startswith("!") else "", rule.removeprefix("!")
    any_depth = "" if "/" in pattern.rstrip().removesuffix("/") else "**/"
    literal = _WILDCARD.sub(r"\\\g<0>", parent)
    whole = f"{negation}{literal}{any_depth}{pattern.removeprefix('/')}"
    # `?` stands for any one byte, and the file can hold neither of these.
    return whole.replace("\n", "?").replace("\ufffd", "?")
