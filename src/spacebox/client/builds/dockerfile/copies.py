"""Translates COPY and ADD."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from spacebox.client.builds.dockerfile import downloads, limits, tars
from spacebox.client.builds.dockerfile.commands import AddNote
from spacebox.client.builds.dockerfile.context import BuildContext, is_directory
from spacebox.client.builds.dockerfile.patterns import IgnoreRules
from spacebox.client.builds.dockerfile.syntax import Heredoc, Instruction, json_form
from spacebox.client.builds.dockerfile.variables import Scope
from spacebox.model.errors import InvalidRequestError
from spacebox.util import file_modes
from spacebox.util.shell_words import expand, expand_heredoc, quote

_Match = tuple[str, tars.Member]
# Adds a stage on `seed` that has this one step, and returns its index.
AddStage = Callable[[Instruction, dict[str, Any]], int]


def from_stage(instruction: Instruction, index: int, scope: Scope) -> list[dict[str, Any]]:
    if instruction.heredocs:
        raise InvalidRequestError("a heredoc can't be copied --from anywhere; use another COPY")
    sources, destination = _arguments(instruction, scope)
    limits.check_count(sources, limits.MAX_STAGE_SOURCES, "sources in a COPY --from")
    copy = {**destination, "from_stage": index, "sources": sources}
    if instruction.switch("parents"):
        copy["parents"] = True
    return [{"copy": copy | _exclusions(instruction, scope)}]


@dataclass
class LocalCopies:
    context: BuildContext
    scratch: Path
    note: AddNote
    add_stage: AddStage
    blobs: dict[str, Path] = field(default_factory=dict)

    def steps(self, instruction: Instruction, scope: Scope) -> list[dict[str, Any]]:
        words, destination = _arguments(instruction, scope)
        openers = {heredoc.opener for heredoc in instruction.heredocs}
        sources = [expand(word, scope) for word in words if word not in openers]
        checksum = expand(instruction.flags.get("checksum", ""), scope)
        if checksum and not (len(sources) == 1 and downloads.is_remote(sources[0])):
            raise InvalidRequestError("--checksum needs exactly one source, which is a URL")
        copies = []
        for source in filter(downloads.is_remote, sources):
            download = downloads.translate(
                instruction, limits.checked_word(source, "a URL"), checksum
            )
            index = self.add_stage(instruction, download.step)
            copy = {**destination, "from_stage": index, "sources": [quote(download.path)]}
            copies.append(copy | _exclusions(instruction, scope))
        local = [source for source in sources if not downloads.is_remote(source)]
        copies += self._local_copies(instruction, local, destination, scope)
        return [{"copy": copy} for copy in copies]

    def content_for_mount(self, instruction: Instruction, source: str) -> dict[str, Any]:
        """Return the fields of a mount that binds `source` in the context."""
        matches = self.context.find(source, wildcards=False)
        members = self._members(instruction, self._entries(matches))
        digest = self._add_blob(*tars.pack(members, self.scratch))
        return {"archive_sha256": digest, "single_file": not _is_directory(matches[0][1])}

    def _local_copies(
        self,
        instruction: Instruction,
        sources: list[str],
        destination: dict[str, Any],
        scope: Scope,
    ) -> Iterator[dict[str, Any]]:
        patterns = [expand(each, scope) for each in instruction.repeated.get("exclude", ())]
        excluded, parents = IgnoreRules.of_flags(patterns), instruction.switch("parents")
        matches = list(self._matches(instruction, sources, scope))
        single_file = len(matches) == 1 and not parents and not _is_directory(matches[0][1])
        for unpacks, alike in groupby(matches, lambda match: _unpacks(instruction, match[1])):
            group = list(alike)
            if unpacks:
                archives = [member for _, member in group if isinstance(member, Path)]
                yield from (self._unpack_step(instruction, each, destination) for each in archives)
            else:
                entries = group if parents else self._entries(group)
                kept = (entry for entry in entries if not excluded.excludes(entry[0]))
                digest = self._add_blob(*tars.pack(self._members(instruction, kept), self.scratch))
                yield {**destination, "archive_sha256": digest, "single_file": single_file}

    def _matches(
        self, instruction: Instruction, sources: list[str], scope: Scope
    ) -> Iterator[_Match]:
        find = (
            self.context.find_with_parents if instruction.switch("parents") else self.context.find
        )
        for source in sources:
            # As in BuildKit, a variable that is empty names the whole context.
            found = list(find(limits.checked_word(source or ".", "a source")))
            if not found:
                self.note(instruction, f"{source} matches nothing")
            yield from found
        for heredoc in instruction.heredocs:
            yield _heredoc_file(heredoc, scope)

    def _members(
        self, instruction: Instruction, entries: Iterable[_Match]
    ) -> dict[str, tars.Member]:
        members: dict[str, tars.Member] = {}
        for name, member in entries:
            if isinstance(member, Path) and not tars.can_pack(member):
                self.note(instruction, f"{name} is a socket, pipe or device, and is left out")
            elif name in members and _is_directory(members[name]) != _is_directory(member):
                raise InvalidRequestError(
                    f"{name} is a directory in only some of the sources; copy them apart"
                )
            else:
                members[name] = member
        return members

    def _entries(self, matches: Iterable[_Match]) -> Iterator[_Match]:
        """Replace each directory with what is in it."""
        for name, member in matches:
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


def _arguments(instruction: Instruction, scope: Scope) -> tuple[list[str], dict[str, Any]]:
    """Return the sources, and the step's fields for the destination, owner and mode."""
    words = json_form(instruction.text)
    words = instruction.words if words is None else words
    if len(words) < 2:
        raise InvalidRequestError(f"{instruction.keyword} needs a source and a destination")
    *sources, dest = (scope.checked(limits.checked_word(word, "a path")) for word in words)
    if any(dest == heredoc.opener for heredoc in instruction.heredocs):
        raise InvalidRequestError("a heredoc can't be the destination; put a path after it")
    destination = {"dest": dest}
    for key, flag in (("owner", "chown"), ("mode", "chmod")):
        if word := instruction.flags.get(flag):
            destination[key] = scope.checked(limits.checked_word(word, f"--{flag}"))
    if mode := expand(destination.get("mode", ""), scope):
        file_modes.check(mode)
    return sources, destination


def _exclusions(instruction: Instruction, scope: Scope) -> dict[str, list[str]]:
    """Return the field that has the server apply --exclude."""
    words = instruction.repeated.get("exclude", [])
    limits.check_count(words, limits.MAX_STAGE_SOURCES, "--exclude flags")
    # This refuses a bad pattern.
    IgnoreRules.of_flags([expand(limits.checked_word(word, "--exclude"), scope) for word in words])
    return {"exclude": words} if words else {}


def _heredoc_file(heredoc: Heredoc, scope: Scope) -> _Match:
    name = posixpath.basename(heredoc.name)
    if name in ("", ".", ".."):
        raise InvalidRequestError(f"{heredoc.opener} can't name a file; choose another word")
    try:
        text = heredoc.text if heredoc.quoted else expand_heredoc(heredoc.text, scope)
    except InvalidRequestError as error:
        hint = f'to copy the text as it is, write <<"{heredoc.name}"'
        raise InvalidRequestError(f"{error.message} ({hint})") from None
    return name, text.encode()


def _is_directory(member: tars.Member) -> bool:
    return isinstance(member, Path) and is_directory(member)


def _unpacks(instruction: Instruction, member: tars.Member) -> bool:
    wanted = instruction.switch("unpack", default=instruction.keyword == "ADD")
    return wanted and isinstance(member, Path) and member.is_file() and tars.is_archive(member)
