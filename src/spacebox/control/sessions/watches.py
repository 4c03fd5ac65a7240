"""File watches. One lives in the guest only while someone is attached, so none replays."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from spacebox.control.sandboxes.access import Access
from spacebox.control.sessions.service import Handle, Sessions
from spacebox.model.errors import LinkResetError
from spacebox.model.sandbox.files import FileEvents, WatchTarget


@dataclass(frozen=True)
class Watches:
    sessions: Sessions
    access: Access

    async def follow(self, handle: Handle) -> AsyncGenerator[FileEvents, None]:
        """The first is empty, and says that watching has begun. It sleeps with the sandbox."""
        sandbox, watch = handle.sandbox, handle.session.target
        assert isinstance(watch, WatchTarget)
        self.sessions.check_attachable(handle.session)
        files = await self.access.files(sandbox.organization_id, sandbox.id)
        self.sessions.note_attach(handle.session)
        interrupted = False
        with self.sessions.counted(sandbox.id):
            while True:
                with suppress(LinkResetError):
                    async with aclosing(files.watch(watch)) as batches:
                        while batch := await handle.unless_revoked(_next(batches)):
                            yield replace(batch, lost=batch.lost or interrupted)
                            interrupted = False
                    return
                interrupted = True
                waking = self.access.once_awake(sandbox, self.access.sandboxes.node.files)
                files = await handle.unless_revoked(waking)


async def _next(batches: AsyncGenerator[FileEvents, None]) -> FileEvents | None:
    return await anext(batches, None)
