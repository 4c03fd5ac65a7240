"""One reader's view of a command's output."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

from spacebox.control.commands.cursors import Cursor
from spacebox.control.commands.limit_enforcer import LimitEnforcer, LimitExceededError
from spacebox.control.sessions.service import Handle, raise_once
from spacebox.model.errors import LinkResetError, SpaceboxError
from spacebox.model.node import Processes
from spacebox.model.sandbox.commands import Chunk, Exit, Output, ProcessStatus
from spacebox.util.tasks import first_completed, with_timeout

T = TypeVar("T")


@dataclass(frozen=True)
class OutputEvent:
    id: int
    chunk: Chunk


@dataclass(frozen=True)
class Resync:
    id: int
    reason: Literal["cursor_out_of_window", "cursor_replay_unavailable"]


@dataclass(frozen=True)
class Exited:
    exit: Exit
    output_truncated: bool


Event = OutputEvent | Resync | Exited


@dataclass
class Attachment:
    """A started process, and the way to it."""

    processes: Processes
    handle: Handle
    status: ProcessStatus
    stall_seconds: float
    counted: Callable[[], AbstractContextManager[None]]
    # A new way in, for when the sandbox has been saved. It waits while the sandbox sleeps.
    reconnect: Callable[[], Awaitable[Processes]]
    referee: LimitEnforcer
    # Raises once the sandbox is asleep.
    refuse_sleep: Callable[[], Awaitable[NoReturn]]
    # From this `time.monotonic()` on, the stream fails rather than sleep with its sandbox.
    deadline: float | None = None
    # Whether to go on past the exit, with what background children have written since.
    background: bool = False
    reader: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def session_id(self) -> str:
        return self.handle.session.id

    async def keep_place(self) -> None:
        """Run beside `events`, this makes the command wait even for a reader that has stalled."""
        while True:
            await asyncio.sleep(self.stall_seconds / 4)
            with suppress(SpaceboxError):  # `events` reports it.
                await (await self.reconnect()).keep_reading(self.session_id, self.reader)

    async def events(self, last_event_id: int | None) -> AsyncGenerator[Event, None]:
        """The guest is asked for more only once all that it sent has been taken from here."""
        with self.counted():
            try:
                async with aclosing(self._events(last_event_id)) as events:
                    async for event in events:
                        yield event
            except LimitExceededError as verdict:
                with suppress(SpaceboxError, TimeoutError):
                    await with_timeout(self.processes.kill(self.session_id), 1)
                yield Exited(verdict.exit, output_truncated=True)
            finally:
                self.referee.close()

    async def _unless_cut_off(self, job: Coroutine[Any, Any, T]) -> T:
        async def asleep_after(deadline: float) -> NoReturn:
            await asyncio.sleep(deadline - time.monotonic())
            await self.refuse_sleep()

        if self.deadline is None:
            return await self.handle.unless_revoked(job)
        return await first_completed(
            raise_once(self.handle.revoked), job, asleep_after(self.deadline)
        )

    async def _output(self, after: int) -> Output:
        while True:
            try:
                asking = self.processes.output(self.session_id, self.reader, after)
                return await self.referee.in_time(asking)
            except LinkResetError:
                self.processes = await self.reconnect()

    async def _events(self, last_event_id: int | None) -> AsyncGenerator[Event, None]:
        cursor = Cursor() if last_event_id is None else Cursor.parse(last_event_id)
        if cursor is None:
            cursor = Cursor()
            yield Resync(cursor.resync_id, "cursor_replay_unavailable")
        truncated, end = False, None
        at_hand = self.status.output if cursor.seq == 0 else None
        while True:
            output = at_hand or await self._unless_cut_off(self._output(cursor.seq))
            at_hand = None
            renewed = time.monotonic()
            if cursor.seq > output.last_seq:
                cursor = cursor.rewound()
                yield Resync(cursor.resync_id, "cursor_out_of_window")
                continue
            if not self.background:
                output = output.until_exit(cursor.seq)
            elif output.exit:  # They may write for ever.
                output = output.up_to(end := end or output.last_seq)
            first_seq = output.chunks[0].seq if output.chunks else output.next_seq
            if first_seq > cursor.seq + 1:
                truncated = True
                yield Resync(cursor.at(first_seq - 1).resync_id, "cursor_out_of_window")
            for chunk in output.chunks:
                yield OutputEvent(cursor.at(chunk.seq).id, self.referee.admit(chunk))
                self.referee.check_output()
                if time.monotonic() - renewed > self.stall_seconds / 10:  # Slow, but not stalled.
                    with suppress(LinkResetError):
                        renewal = self.processes.keep_reading(self.session_id, self.reader)
                        await self._unless_cut_off(renewal)
                    renewed = time.monotonic()
            cursor = cursor.at(output.next_seq - 1)
            if output.exit and cursor.seq == output.last_seq:
                yield Exited(output.exit, truncated)
                return
