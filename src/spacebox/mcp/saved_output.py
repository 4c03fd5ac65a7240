"""Keeps what a reply has no room for, in files of the sandbox."""

import secrets
from collections import deque
from contextlib import suppress

from spacebox import AsyncSandbox, SpaceboxError
from spacebox.mcp.truncate import Capture

_MAX_FILES = 32


def new_path(suffix: str) -> str:
    return f"/tmp/mcp-{secrets.token_hex(4)}.{suffix}"


class SavedOutput:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._paths: deque[str] = deque()

    async def cut(self, capture: Capture) -> str:
        return capture.shown(None if capture.fits else await self.save(bytes(capture.kept), "txt"))

    async def cut_text(self, text: str) -> str:
        return await self.cut(Capture(text.encode(errors="replace")))

    async def save(self, data: bytes, suffix: str) -> str | None:
        """Its path; None if it can't be written, which must not cost the model its reply."""
        if len(self._paths) >= _MAX_FILES:
            with suppress(SpaceboxError):
                await self._box.files.remove(self._paths.popleft())
        path = new_path(suffix)
        try:
            await self._box.files.write(path, data)
        except SpaceboxError:
            return None
        self._paths.append(path)
        return path
