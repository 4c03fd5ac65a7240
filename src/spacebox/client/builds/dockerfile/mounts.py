"""Translates the flags of RUN: its mounts and its network."""

import csv
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spacebox.client.builds.dockerfile import limits
from spacebox.client.builds.dockerfile.commands import AddNote
from spacebox.client.builds.dockerfile.copies import LocalCopies
from spacebox.client.builds.dockerfile.syntax import Instruction, closest
from spacebox.client.builds.dockerfile.variables import Scope
from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import expand, quote

_OWNERSHIP = ("mode", "uid", "gid")
_OPTIONS = {
    "bind": ("from", "source", "id"),
    "cache": ("from", "source", "id", "sharing", *_OWNERSHIP),
    "tmpfs": ("size", "id"),
    "secret": ("source", "id", "env", "required", *_OWNERSHIP),
    "ssh": ("id", "required", *_OWNERSHIP),
}
_COMMON_OPTIONS = ("type", "target", "readonly", "readwrite")
_ALIASES = {"src": "source", "dst": "target", "destination": "target"}
_ALIASES |= {"ro": "readonly", "rw": "readwrite"}
_SWITCHES = ("readonly", "readwrite", "required")
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?")


@dataclass(frozen=True)
class RunFlags:
    copies: LocalCopies
    note: AddNote
    # Returns the recipe's index for a stage or an image that an instruction names.
    index_of: Callable[[str, Instruction], int]

    def fields(self, instruction: Instruction, scope: Scope) -> dict[str, Any]:
        """Return the fields of a `run` step."""
        fields: dict[str, Any] = {}
        network = instruction.flags.get("network", "default")
        if network not in ("default", "none", "host"):
            raise InvalidRequestError("--network must be default, none or host")
        if network == "none":
            fields["network"] = "none"
        elif network == "host":
            self.note(instruction, "--network=host is the build VM's network, under its policy")
        if instruction.flags.get("security", "sandbox") not in ("sandbox", "insecure"):
            raise InvalidRequestError("--security must be sandbox or insecure")
        words = instruction.repeated.get("mount", [])
        limits.check_count(words, limits.MAX_MOUNTS, "mounts in a RUN")
        mounts = [self._mount(instruction, _options(expand(word, scope))) for word in words]
        return fields | ({"mounts": list(filter(None, mounts))} if any(mounts) else {})

    def _mount(self, instruction: Instruction, options: dict[str, str]) -> dict[str, Any] | None:
        kind, target = options["type"], options.get("target")
        if kind == "ssh":
            if _switch(options, "required"):
                raise InvalidRequestError(
                    "a build has no ssh agent; fetch over HTTPS with --secret NAME@HOST, or mount "
                    "a key with type=secret"
                )
            self.note(instruction, "a build has no ssh agent, so type=ssh mounts nothing")
            return None
        mount: dict[str, Any] = {"type": kind}
        if kind == "secret":
            name = options.get("id") or options.get("source") or posixpath.basename(target or "")
            mount |= {"id": limits.checked_word(name, "a secret's id")}
            mount |= {"required": _switch(options, "required")}
            if "env" in options:
                mount["env"] = limits.checked_word(options["env"], "env", limits.MAX_NAME_BYTES)
            else:
                target = target or f"/run/secrets/{posixpath.basename(name)}"
        else:
            target = target or "."
        if target:
            mount["target"] = quote(limits.checked_word(target, "a mount's target"))
        if kind == "cache" and options.get("id"):
            mount["id"] = limits.checked_word(options["id"], "a cache's id")
        source = limits.checked_word(options.get("source") or "/", "a mount's source")
        if options.get("from"):
            mount["from_stage"] = self.index_of(options["from"], instruction)
            mount["source"] = quote(source)
        elif kind == "bind":
            mount |= self.copies.content_for_mount(instruction, source)
        writable = _switch(options, "readwrite", default=kind in ("cache", "tmpfs"))
        mount["read_only"] = _switch(options, "readonly", default=not writable)
        return mount | _numbers(options)


def _options(text: str) -> dict[str, str]:
    options = {}
    line = " ".join(limits.checked_word(text, "--mount").splitlines())
    for option in next(csv.reader([line]), []):
        name, equals, value = option.partition("=")
        name = _ALIASES.get(name.lower(), name.lower())
        if not equals and name not in _SWITCHES:
            raise InvalidRequestError(f"write the mount's option {name[:40]!r} as NAME=VALUE")
        options[name] = value if equals else "true"
    kind = options["type"] = options.get("type", "bind").lower()
    if kind not in _OPTIONS:
        shown = kind[:40]
        raise InvalidRequestError(f"{shown} is no type of mount; {closest(shown, _OPTIONS)}")
    for name in options:
        if name not in (known := (*_COMMON_OPTIONS, *_OPTIONS[kind])):
            fix = closest(name[:40], known)
            raise InvalidRequestError(f"a mount of type {kind} has no option {name[:40]}; {fix}")
    return options


def _switch(options: dict[str, str], name: str, *, default: bool = False) -> bool:
    if name in options and options[name].lower() not in _BOOLEANS:
        raise InvalidRequestError(f"a mount's {name} must be true or false")
    return _BOOLEANS[options[name].lower()] if name in options else default


def _numbers(options: dict[str, str]) -> dict[str, int]:
    numbers = {}
    for name in (each for each in _OWNERSHIP if each in options):
        pattern, base = (r"0?[0-7]{1,4}", 8) if name == "mode" else (r"[0-9]{1,9}", 10)
        if not re.fullmatch(pattern, options[name]):
            raise InvalidRequestError(f"a mount's {name} must be a number in base {base}")
        numbers[name] = int(options[name], base)
    if "size" in options:
        if not (size := _SIZE.fullmatch(options["size"].lower())):
            raise InvalidRequestError("a mount's size must be like 64m or 1g")
        if size_bytes := int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " ")):
            numbers["size_bytes"] = min(size_bytes, 2**62)
    return numbers
