"""Finds files by name or by content, with the ripgrep that every guest has."""

import posixpath
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from spacebox.client import arguments
from spacebox.client.coding import ignore_files
from spacebox.client.coding.globs import Glob
from spacebox.client.coding.matches import FORMAT, LineParser, Match
from spacebox.client.commands.process import AsyncProcess, deferred_process, lossless_process
from spacebox.client.transport.api import Api
from spacebox.model.errors import FailedPreconditionError, InvalidRequestError, NotFoundError
from spacebox.model.sandbox import advice
from spacebox.model.sandbox.command_limits import Limits

T = TypeVar("T")

_MAX_OUTPUT_BYTES = 256 * 2**20
_MAX_LISTING_BYTES = 16 * 2**20
# ripgrep compiles one file's rules together, and drops them all if the result is too large.
_MAX_REWRITTEN_BYTES = 128 * 2**10
_MAX_ERROR_BYTES = 2000
_RIPGREP = ["spacebox-rg", "--no-config", "--hidden", "--no-require-git", "--sort=path"]
_VERSION_CONTROL = [f"--glob=!{name}" for name in (".git", ".hg", ".svn")]
_KERNEL_DIRECTORIES = [f"--glob=!/{name}" for name in ("dev", "proc", "sys")]
_ONLY_RULES_FROM_STDIN = ["--no-ignore", "--ignore-file=/dev/stdin"]
_ESCAPE_OR_SET = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")
_ENDINGS = {
    "timeout": "the search ran out of time",
    "output_limit": "the search gave too much output",
    "oom": "the sandbox ran out of memory",
    "signaled": "the search was killed",
}


@dataclass(frozen=True)
class Found(Generic[T]):
    """What a search found, in the order of the paths. As a string it has one item on each line.

    `truncated` means that there is more, or may be. `problems` says what could not be searched.
    """

    items: list[T]
    truncated: bool
    problems: list[str]

    def __str__(self) -> str:
        return "".join(f"{item}\n" for item in self.items)


@dataclass(frozen=True)
class Search:
    """One search, of a file or a directory."""

    api: Api
    sandbox_path: str
    # As the caller gave it, and where it really is.
    path: str
    real_path: str
    is_directory: bool
    include_ignored: bool
    limit: int
    timeout: float | None
    user: str | None

    async def files(self, glob: Glob) -> Found[str]:
        def parse(record: bytes, prefix: str) -> str | None:
            return self._shown(record.decode(errors="replace").removeprefix(prefix), glob)

        return await self._run(["--files", "--null", *_name_filter(glob)], b"\0", parse)

    async def lines(self, flags: list[str], glob: Glob | None) -> Found[Match]:
        parser = LineParser()

        def parse(record: bytes, prefix: str) -> Match | None:
            match = parser.parse(record)
            path = match and self._shown(match.path.removeprefix(prefix), glob)
            return match._replace(path=path) if match and path else None

        # With a larger buffer, a search that is killed would lose what it had found.
        flags = [*FORMAT, "--stats", "--line-buffered", *flags, *_name_filter(glob)]
        flags += [] if self.is_directory else ["--text"]
        return await self._run(flags, b"\n", parse)

    async def _run(
        self, flags: list[str], separator: bytes, parse: Callable[[bytes, str], T | None]
    ) -> Found[T]:
        if self.limit < 1:
            raise InvalidRequestError("limit must be 1 or more", field="limit")
        arguments.duration("timeout", self.timeout)  # Refuse a bad one before it is divided.
        process, prefix = await self._start(flags)
        items: list[T] = []
        errors, searched = bytearray(), False
        async with _killed_on_error(process):
            async with aclosing(_records(process, separator, errors)) as records:
                async for record in records:
                    searched = True
                    if (item := parse(record, prefix)) is None:
                        continue
                    if len(items) == self.limit:
                        await process.kill()
                        return Found(items, truncated=True, problems=_lines(errors, prefix))
                    items.append(item)
            result = await process.wait()
        if ending := _ENDINGS.get(result.reason):
            return Found(items, truncated=True, problems=[ending, *_lines(errors, prefix)])
        # A search of contents that ran at all ends with statistics.
        if "--stats" in flags and not searched:
            raise InvalidRequestError("\n".join(_lines(errors, prefix)), field="pattern")
        return Found(items, truncated=False, problems=_lines(errors, prefix))

    async def _start(self, flags: list[str]) -> tuple[AsyncProcess, str]:
        """Return ripgrep's process, and what it puts before each path."""
        if not self.is_directory:
            cwd, name = posixpath.split(self.real_path)
            return await self._ripgrep([*flags, f"./{name}"], cwd, self.timeout), "./"
        if self.include_ignored:
            flags = [*flags, "--no-ignore", "./"]
            return await self._ripgrep(flags, self.real_path, self.timeout), "./"
        # Listing the ignore files may take half of the timeout, and the search gets the rest.
        began, half = time.monotonic(), self.timeout and self.timeout / 2
        listing = await self._list_ignore_files(half)
        seconds = half and max(2 * half - (time.monotonic() - began), half)
        if ignore_files.is_misread(listing):
            directory = await self._directory_without_links(half)
            rules = ignore_files.rewritten(directory, listing)
            if len(rules.encode()) <= _MAX_REWRITTEN_BYTES:
                prefix = posixpath.join(f".{directory}", "")
                flags = [*flags, *_ONLY_RULES_FROM_STDIN, prefix]
                return await self._ripgrep(flags, "/", seconds, stdin=rules), prefix
        return await self._ripgrep([*flags, "./"], self.real_path, seconds), "./"

    async def _list_ignore_files(self, timeout: float | None) -> bytes:
        flags = ignore_files.listing_arguments(self.real_path)
        process = await self._ripgrep(flags, self.real_path, timeout, _MAX_LISTING_BYTES)
        async with _killed_on_error(process):
            result = await process.wait()
        return result.stdout_bytes if result.reason == "exited" else b""

    async def _directory_without_links(self, timeout: float | None) -> str:
        body = arguments.command_body(
            "pwd -P", env=None, cwd=self.real_path, user=self.user, timeout=timeout
        )
        result = await deferred_process(self.api, self.sandbox_path, body).wait()
        return result.stdout.removesuffix("\n") or self.real_path

    async def _ripgrep(
        self,
        flags: list[str],
        cwd: str,
        timeout: float | None,
        output_bytes: int = _MAX_OUTPUT_BYTES,
        stdin: str | None = None,
    ) -> AsyncProcess:
        body = arguments.command_body(
            [*_RIPGREP, *_VERSION_CONTROL, *flags, *(_KERNEL_DIRECTORIES if cwd == "/" else [])],
            env=None,
            cwd=cwd,
            user=self.user,
            timeout=timeout,
            limits=Limits(output_bytes=output_bytes),
        )
        return await lossless_process(self.api, self.sandbox_path, body, stdin, timeout)

    def _shown(self, found: str, glob: Glob | None) -> str | None:
        """Return the path as the caller would write it, or None if `glob` leaves it out."""
        if glob and not glob.matches(found):
            return None
        if not self.is_directory:
            return self.path
        return posixpath.join(self.path, found).removeprefix("./")


@asynccontextmanager
async def _killed_on_error(process: AsyncProcess) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        await process._abandon(error)
        if isinstance(error, NotFoundError) and error.details.get("field") == "command[0]":
            raise FailedPreconditionError(advice.OLD_AGENT, reason="old_agent") from None
        raise


def grep_flags(
    pattern: str, *, literal: bool, ignore_case: bool, context: int, most: int | None
) -> list[str]:
    if "\n" in pattern or (not literal and r"\n" in _ESCAPE_OR_SET.findall(pattern)):
        message = "a match lies within one line; search for one of the lines, with a context"
        raise InvalidRequestError(message, field="pattern")
    if context < 0 or (most is not None and most < 1):
        raise InvalidRequestError("context must be 0 or more, and max_per_file 1 or more")
    flags = ["--crlf", "--engine=auto", f"--context={context}", "--regexp", pattern]
    flags += ["--fixed-strings"] if literal else []
    flags += ["--ignore-case"] if ignore_case else []
    return flags if most is None else [*flags, f"--max-count={most}"]


def _name_filter(glob: Glob | None) -> list[str]:
    """Spare ripgrep the files whose names can't match. Its own --glob would undo .gitignore."""
    # It reads these characters in another way. Its `?` is one byte.
    if glob is None or any(re.search(r"[?:\\{}\[\]]", name) for name in glob.names):
        return []
    return [*(f"--type-add=wanted:{name}" for name in glob.names), "--type=wanted"]


async def _records(
    process: AsyncProcess, separator: bytes, errors: bytearray
) -> AsyncGenerator[bytes, None]:
    unfinished = bytearray()
    async with aclosing(aiter(process)) as outputs:
        async for output in outputs:
            if output.stream == "stderr":
                errors += output.data[: _MAX_ERROR_BYTES - len(errors)]
                continue
            *ends, rest = output.data.split(separator)
            for end in ends:
                unfinished += end
                yield bytes(unfinished)
                unfinished.clear()
            unfinished += rest


def _lines(errors: bytearray, prefix: str) -> list[str]:
    return errors.decode(errors="replace").replace(prefix, "./").splitlines()
