"""Translates ADD of a URL or a git repository.

Each becomes a stage of its own on `seed`, which has curl and git. So a download goes through the
gateway under the build's policy, whatever the image that it is for.
"""

import posixpath
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from spacebox.client.builds.dockerfile.syntax import Instruction, closest
from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.builds import UNDATED

_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:", re.IGNORECASE)
_CHECKSUM = re.compile(r"sha(256):([0-9a-f]{64})|sha(384):([0-9a-f]{96})|sha(512):([0-9a-f]{128})")
_COMMIT = re.compile(r"[0-9a-f]{1,64}")
_GIT_OPTIONS = (
    *("ref", "branch", "tag", "subdir"),
    *("checksum", "commit", "keep-git-dir", "submodules"),
)

# A file that the server gives no date stays undated, so that later steps stay cached.
_FETCH_URL = f"""
url=$1 file=/download/$2 bits=$3 checksum=$4 unpack=$5
mkdir /download /unpacked
touch /started
curl --fail --silent --show-error --location --globoff --remote-time --output "$file" --url "$url"
if [ ! "$file" -ot /started ]; then touch --date @{UNDATED} "$file"; fi
chmod 600 "$file"
found=$("sha${{bits:-256}}sum" < "$file" | cut -d' ' -f1)
if [ "$found" != "${{checksum:-$found}}" ]; then
    echo "its checksum is sha$bits:$found, which is not that of --checksum" >&2
    exit 1
fi
if [ -n "$unpack" ] && tar --list --file "$file" > /dev/null 2>&1; then
    tar --extract --numeric-owner --file "$file" --directory /unpacked
else
    mv "$file" /unpacked
fi
"""
_FETCH_GIT = f"""
url=$1 ref=$2 commit=$3 keep_git=$4 submodules=$5
export GIT_TERMINAL_PROMPT=0
if [ -n "${{GIT_AUTH_TOKEN-}}" ]; then
    export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="credential.$(echo "$url" | cut -d/ -f1-3).helper"
    export GIT_CONFIG_VALUE_0='!echo username=x-access-token; echo "password=$GIT_AUTH_TOKEN"; :'
fi
git init --quiet /unpacked
cd /unpacked
git remote add -- origin "$url"
git fetch --quiet --depth 1 -- origin "$ref"
git checkout --quiet FETCH_HEAD
case "$(git rev-parse HEAD) $(git rev-parse FETCH_HEAD)" in
    "$commit"* | *" $commit"*) ;;
    *) echo "its commit is $(git rev-parse HEAD), which is not that of --checksum" >&2; exit 1 ;;
esac
if [ -n "$submodules" ]; then git submodule --quiet update --init --recursive --depth 1; fi
# The URL may hold a login.
git remote set-url origin "$(echo "$url" | sed 's|//[^/]*@|//|')"
rm .git/FETCH_HEAD
if [ -z "$keep_git" ]; then find . -name .git -prune -exec rm -rf {{}} +; fi
find . -exec touch --no-dereference --date @{UNDATED} {{}} +
"""


@dataclass(frozen=True)
class Download:
    # The step of the stage that fetches it, and the path in that stage to copy.
    step: dict[str, Any]
    path: str


def is_remote(source: str) -> bool:
    return bool(_REMOTE.match(source))


def translate(instruction: Instruction, source: str, checksum: str) -> Download:
    if instruction.keyword != "ADD":
        raise InvalidRequestError("COPY takes no URL; use ADD")
    try:
        url = urlsplit(source)
    except ValueError as error:
        raise InvalidRequestError(f"the URL is not valid: {error}") from None
    if url.scheme not in ("http", "https", "git"):
        raise InvalidRequestError(
            "ADD fetches over https, http and git, and a build has no ssh agent; use the https:// "
            "URL, with --secret GIT_AUTH_TOKEN@HOST if it is private"
        )
    if url.scheme == "git" or url.path.endswith(".git"):
        return _repository(instruction, source, checksum)
    if checksum and not _CHECKSUM.fullmatch(checksum):
        raise InvalidRequestError("--checksum must be sha256: and 64 lower-case hex digits")
    name = posixpath.basename(unquote(url.path).rstrip("/"))
    name = "__unnamed__" if name in ("", ".", "..") else name
    bits, _, digits = checksum.removeprefix("sha").partition(":")
    unpack = instruction.switch("unpack")
    step = _step(_FETCH_URL, source, name, bits, digits, _text(unpack), cache=bool(checksum))
    return Download(step, "/unpacked" if unpack else "/unpacked/*")


def _repository(instruction: Instruction, source: str, checksum: str) -> Download:
    url = urlsplit(source)
    options = dict(parse_qsl(url.query, keep_blank_values=True))
    for name in options.keys() - _GIT_OPTIONS:
        fix = closest(name[:40], _GIT_OPTIONS)
        raise InvalidRequestError(f"a git URL has no option {name[:40]}; {fix}")
    ref, _, subdirectory = unquote(url.fragment).partition(":")
    prefixes = {"ref": "", "branch": "refs/heads/", "tag": "refs/tags/"}
    ref = next((prefixes[name] + options[name] for name in prefixes if name in options), ref)
    commit = options.get("checksum") or options.get("commit") or checksum
    if commit and not _COMMIT.fullmatch(commit):
        raise InvalidRequestError("for git, --checksum must be a commit's hash, or the start of it")
    keep_git = options.get("keep-git-dir", instruction.flags.get("keep-git-dir")) in ("", "true")
    submodules = options.get("submodules") != "false"
    remote = url._replace(query="", fragment="").geturl()
    arguments = remote, ref or "HEAD", commit, _text(keep_git), _text(submodules)
    path = posixpath.normpath(f"/{options.get('subdir', subdirectory).lstrip('/')}")
    step = _step(_FETCH_GIT, *arguments, cache=bool(commit))
    step["run"]["mounts"] = [{"type": "secret", "id": "GIT_AUTH_TOKEN", "env": "GIT_AUTH_TOKEN"}]
    return Download(step, f"/unpacked{path}")


def _step(script: str, *arguments: str, cache: bool) -> dict[str, Any]:
    """Only a checksum says that a download is the same as last time."""
    command = ["sh", "-ec", script, "ADD", *arguments]
    return {"run": {"command": command, "user": "0", "cache": cache}}


def _text(switch: bool) -> str:
    return "yes" if switch else ""
