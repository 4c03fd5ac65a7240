"""Jails that run one job and never outlive the task that started them."""

import asyncio
import json
import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from spacebox.host import files
from spacebox.host.isolation.jail import Jail, Jailer, JailSpec
from spacebox.util.tasks import uninterrupted

KILLED = 137
_OUTPUT_CHARACTERS = 2000


@dataclass(frozen=True)
class JailResult:
    # None if the program never ran.
    status: int | None
    # The end of the program's output, as one printable line.
    output: str


@dataclass(frozen=True)
class OneshotJail:
    jail: Jail
    status_pipe: int

    async def result(self) -> JailResult:
        await self.jail.wait()
        await self.jail.console.wait()
        status = None
        with suppress(BlockingIOError):
            for line in os.read(self.status_pipe, 65536).splitlines():
                status = json.loads(line).get("exit-code")
        return JailResult(status, one_line(self.jail.console_tail()[-_OUTPUT_CHARACTERS:]))


def one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text).strip()


def new_name_and_directory(work: Path, purpose: str) -> tuple[str, Path]:
    """Return a unique name for a jail, and a directory for its state."""
    name = f"{purpose}-{secrets.token_hex(8)}"
    return name, work / name


def anonymous_file(work: Path) -> IO[bytes]:
    """Open a temporary file for a jail to write to. It has no name, so a crash can't leak it."""
    return tempfile.TemporaryFile(dir=work, buffering=0)


@asynccontextmanager
async def running(jailer: Jailer, spec: JailSpec) -> AsyncIterator[OneshotJail]:
    """Create the jail and its directory, and remove both on exit."""
    spec.directory.mkdir(mode=0o700)
    status, status_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    starting = asyncio.ensure_future(
        asyncio.to_thread(jailer.start, replace(spec, status_fd=status_write))
    )

    async def clean_up() -> None:
        await asyncio.gather(starting, return_exceptions=True)
        os.close(status_write)
        try:
            if jail := Jail.find(spec.directory):
                await jail.destroy()
        finally:
            os.close(status)
        files.remove_tree(spec.directory)

    try:
        yield OneshotJail(await asyncio.shield(starting), status)
    finally:
        await uninterrupted(clean_up())
