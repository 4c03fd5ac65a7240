"""Rewrites the ignore files that git can read and ripgrep can't.

ripgrep misses the first rule after a byte order mark, and all rules from a line that is not UTF-8.
"""

import codecs
import posixpath
import re

# A later one overrides an earlier one.
_NAMES = (".git/info/exclude", ".gitignore", ".ignore", ".rgignore")
# In a submodule or a worktree, .git is a file.
_REPOSITORY = re.compile(r"(.*/)\.git(?:/HEAD)?", re.DOTALL)
_GLOBS = (".git", "!**/.git/*", "**/.git/{HEAD,info}", *(f"**/{name}" for name in _NAMES))
# Through a symbolic link, a directory may have more parents than its path shows.
_SPARE_PARENTS = 8
_PATH_AND_LINE = re.compile(rb"([^\0]*)\0([^\n]*\n)")
_WILDCARD = re.compile(r"[*?\[\]{}\\]")
_UNWRITABLE = re.compile("[\n\udc80-\udcff]")


def listing_arguments(directory: str) -> list[str]:
    """Make ripgrep, run in `directory`, print the ignore files that apply to it, as they are."""
    parents = ["../" * (up + 1) for up in range(directory.count("/") + _SPARE_PARENTS)]
    above = [parent + name for parent in parents for name in (".git", *_NAMES[1:])]
    return [
        *("--encoding=none", "--text", "--null", "--with-filename", "--no-messages", "--regexp=^"),
        *(f"--glob={glob}" for glob in _GLOBS),
        *("./", *above),
    ]


def is_misread(listing: bytes) -> bool:
    return any(
        line.startswith(codecs.BOM_UTF8) or line.decode(errors="ignore").encode() != line
        for _, line in _PATH_AND_LINE.findall(listing)
    )


def rewritten(directory: str, listing: bytes) -> str:
    """Return all their rules as one file for the root directory. `directory` has no links."""
    files = _files(directory, listing)
    roots = {match[1] for file in files if (match := _REPOSITORY.fullmatch(file))}
    # git's rules for the directories above a repository don't apply in it.
    groups = [((False, len(root), -1, 0), root, ["!/**"]) for root in roots]
    for file, text in files.items():
        for kind, name in enumerate(_NAMES):
            if file.endswith(f"/{name}"):
                parent, is_git = file.removesuffix(name), name.startswith(".git")
                inside = [len(root) for root in roots if is_git and parent.startswith(root)]
                rank = (not is_git, max(inside, default=0), kind, len(parent))
                groups.append((rank, parent, re.split(r"\r?\n", text)))
    return "".join(
        f"{_from_root(parent, rule)}\n"
        for _, parent, rules in sorted(groups)
        for rule in rules
        if rule.removeprefix("!").rstrip().strip("/") and not rule.startswith("#")
    )


def _files(directory: str, listing: bytes) -> dict[str, str]:
    lines: dict[str, list[bytes]] = {}
    for path, line in _PATH_AND_LINE.findall(listing):
        lines.setdefault(path.decode(errors="surrogateescape"), []).append(line)
    return {
        posixpath.normpath(posixpath.join(directory, path)): (
            b"".join(each).decode("utf-8-sig", errors="surrogateescape")
        )
        for path, each in lines.items()
    }


def _from_root(parent: str, rule: str) -> str:
    negation, pattern = "!" if rule.startswith("!") else "", rule.removeprefix("!")
    any_depth = "" if "/" in pattern.rstrip().removesuffix("/") else "**/"
    literal = _WILDCARD.sub(r"\\\g<0>", parent)
    whole = f"{negation}{literal}{any_depth}{pattern.removeprefix('/')}"
    # The file can't hold these bytes, so each becomes any byte that is not printable ASCII.
    return _UNWRITABLE.sub("[! -~]", whole)
