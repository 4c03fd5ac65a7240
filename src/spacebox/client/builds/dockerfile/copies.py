"""Translates COPY and ADD."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from spacebox.client.builds.dockerfile import limits, tars
from spacebox.client.builds.dockerfile.commands import AddNote
from spacebox.client.builds.dockerfile.context import BuildContext, is_directory
from spacebox.client.builds.dockerfile.syntax import Heredoc, Instruction, json_form
from spacebox.client.builds.dockerfile.variables import Scope, checked_syntax
from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import expand, expand_heredoc

_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:", re.IGNORECASE)
_OCTAL_MODE = re.compile(r"0*[0-7]{1,4}")

_Match = tuple[str, tars.Member]


def from_stage(instruction: Instruction, index: int) -> list[dict[str, Any]]:
    if instruction.heredocs:
        raise InvalidRequestError("a heredoc can't be copied --from anywhere")
    sources, destination = _arguments(instruction)
    limits.check_count(sources, limits.MAX_STAGE_SOURCES, "sources in a COPY --from")
    return [{"copy": {**destination, "from_stage": index, "sources": sources}}]


@dataclass
class LocalCopies:
    context: BuildContext
    scratch: Path
    note: AddNote
    blobs: dict[str, Path] = field(default_factory=dict)

    def steps(self, instruction: Instruction, scope: Scope) -> list[dict[str, Any]]:
        sources, destination = _arguments(instruction)
        matches = list(self._matches(instruction, sources, scope))
        single_file = len(matches) == 1 and not _is_directory(matches[0][1])
        copies = []
        for unpacks, group in groupby(matches, lambda match: _unpacks(instruction, match[1])):
            if unpacks:
                archives = [member for _, member in group if isinstance(member, Path)]
                copies += [self._unpack_step(instruction, each, destination) for each in archives]
            else:
                digest = self._add_blob(*tars.pack(self._members(instruction, group), self.scratch))
                copies.append({**destination, "archive_sha256": digest, "single_file": single_file})
        return [{"copy": copy} for copy in copies]

    def _matches(
        self, instruction: Instruction, words: list[str], scope: Scope
    ) -> Iterator[_Match]:
        openers = {heredoc.opener for heredoc in instruction.heredocs}
        for source in (expand(word, scope) for word in words if word not in openers):
            if _REMOTE.match(limits.checked_word(source, "a source")):
                raise InvalidRequestError(
                    f"{instruction.keyword} of a URL or a git repository is not supported;"
                    " fetch it with RUN"
                )
            found = self.context.find(source)
            if not found:
                self.note(instruction, f"{source} matches nothing")
            yield from found
        for heredoc in instruction.heredocs:
            yield _heredoc_file(heredoc, scope)

    def _members(self, instruction: Instruction, group: Iterator[_Match]) -> dict[str, tars.Member]:
        members: dict[str, tars.Member] = {}
        for match in group:
            for name, member in self._entries(*match):
                if isinstance(member, Path) and not tars.can_pack(member):
                    self.note(instruction, f"{name} is a socket, pipe or device, and is left out")
                elif name in members and _is_directory(members[name]) != _is_directory(member):
                    raise InvalidRequestError(f"{name} is a directory in only some of the sources")
                else:
                    members[name] = member
        return members

    def _entries(self, name: str, member: tars.Member) -> Iterator[_Match]:
        if isinstance(member, Path) and member.is_dir():
            for path in self.context.below(member):
                yield path.relative_to(member).as_posix(), path
        else:
            yield name, member

    def _unpack_step(
        self, instruction: Instruction, archive: Path, destination: dict[str, Any]
    ) -> dict[str, Any]:
        copy = {
            **destination,
            "archive_sha256": self._add_blob(*tars.decompress(archive, self.scratch)),
        }
        if copy.pop("mode", None):
            self.note(instruction, f"--chmod has no effect on what is unpacked from {archive.name}")
        return copy

    def _add_blob(self, digest: str, tar: Path) -> str:
        self.blobs[digest] = tar
        return digest


def _arguments(instruction: Instruction) -> tuple[list[str], dict[str, Any]]:
    """Return the sources, and the step's fields for the destination, owner and mode."""
    words = json_form(instruction.text)
    words = instruction.words if words is None else words
    if len(words) < 2:
        raise InvalidRequestError(f"{instruction.keyword} needs a source and a destination")
    *sources, dest = (checked_syntax(limits.checked_word(word, "a path")) for word in words)
    if any(dest == heredoc.opener for heredoc in instruction.heredocs):
        raise InvalidRequestError("a heredoc can't be the destination")
    destination = {"dest": dest}
    for key, flag in (("owner", "chown"), ("mode", "chmod")):
        if word := instruction.flags.get(flag):
            destination[key] = checked_syntax(limits.checked_word(word, f"--{flag}"))
    mode = destination.get("mode")
    if mode and "$" not in mode and not _OCTAL_MODE.fullmatch(expand(mode, {})):
        raise InvalidRequestError(f"--chmod={mode} is not supported; give it in octal, as in 755")
    return sources, destination


def _heredoc_file(heredoc: Heredoc, scope: Scope) -> _Match:
    name = posixpath.basename(heredoc.name)
    if name in ("", ".", ".."):
        raise InvalidRequestError(f"{heredoc.opener} can't name a file")
    try:
        text = heredoc.text if heredoc.quoted else expand_heredoc(heredoc.text, scope)
    except InvalidRequestError as error:
        hint = f'to copy the text as it is, write <<"{heredoc.name}"'
        raise InvalidRequestError(f"{error.message} ({hint})") from None
    return name, text.encode()


def _is_directory(member: tars.Member) -> bool:
    return isinstance(member, Path) and is_directory(member)


def _unpacks(instruction: Instruction, member: tars.Member) -> bool:
    if instruction.keyword != "ADD" or isinstance(member, bytes):
        return False
    return member.is_file() and tars.is_archive(member)
