"""Streams a running command's output, and sends it input."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass
from signal import SIGKILL
from typing import Any, Literal, NoReturn, TypeVar

import attrs

from spacebox.control.commands.cursors import Cursor
from spacebox.control.commands.limit_enforcer import LimitEnforcer, LimitExceededError
from spacebox.control.sessions import Handle, Sessions, raise_when_revoked
from spacebox.model.errors import LinkResetError, SessionEndedError, SpaceboxError
from spacebox.model.node import Processes
from spacebox.model.sandbox.commands import Chunk, Exit, Output, ProcessStatus, TerminalSize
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


@attrs.frozen(kw_only=True)
class ProcessInput:
    """Sends input, signals and terminal sizes to a process, unless its session is revoked."""

    _handle: Handle
    _connect: Callable[[], Awaitable[Processes]]

    async def write(self, data: bytes, offset: int | None = None) -> None:
        await (await self._processes()).write_stdin(self._handle.session.id, data, offset)

    async def close(self) -> None:
        await (await self._processes()).close_stdin(self._handle.session.id)

    async def resize(self, size: TerminalSize) -> None:
        await (await self._processes()).resize(self._handle.session.id, size)

    async def signal(self, number: int, *, group: bool = False) -> None:
        # A process outlives its revoked session, so its owner must still be able to kill it.
        processes = await (self._connect() if number == SIGKILL else self._processes())
        await processes.signal(self._handle.session.id, number, group=group)

    async def _processes(self) -> Processes:
        processes = await self._connect()  # The session may be revoked during this wait.
        if self._handle.session.revoked or self._handle.revoked.is_set():
            raise SessionEndedError
        return processes


@attrs.define(kw_only=True)
class Attachment:
    """One reader's connection to a started process."""

    handle: Handle
    status: ProcessStatus
    _processes: Processes
    _sessions: Sessions
    _enforcer: LimitEnforcer
    _stall_seconds: float
    # Connects again after the sandbox was saved. It waits while the sandbox sleeps.
    _reconnect: Callable[[], Awaitable[Processes]]
    _raise_when_asleep: Callable[[], Awaitable[NoReturn]]
    # After this `time.monotonic()`, the stream fails if its sandbox sleeps, instead of waiting.
    deadline: float | None = None
    # Whether to go on past the exit, with what background children have written since.
    background: bool = False
    _reader: str = attrs.field(init=False, factory=lambda: secrets.token_hex(8))

    @property
    def input(self) -> ProcessInput:
        """Input sent this way waits while the sandbox sleeps, and does not wake it."""
        return ProcessInput(handle=self.handle, connect=self._reconnect)

    @property
    def session_id(self) -> str:
        return self.handle.session.id

    async def keep_reading(self) -> None:
        """Run beside `events`, this makes the command wait even for a reader that has stalled."""
        while True:
            await asyncio.sleep(self._stall_seconds / 4)
            with suppress(SpaceboxError):  # `events` reports it.
                await (await self._reconnect()).keep_reading(self.session_id, self._reader)

    async def events(self, last_event_id: int | None) -> AsyncGenerator[Event, None]:
        """The guest is asked for more only once all that it sent has been taken from here."""
        with self._sessions.count_stream(self.handle.sandbox.id):
            try:
                async with aclosing(self._events(last_event_id)) as events:
                    async for event in events:
                        yield event
            except LimitExceededError as verdict:
                with suppress(SpaceboxError, TimeoutError):
                    await with_timeout(self._processes.kill(self.session_id), 1)
                yield Exited(verdict.exit, output_truncated=True)
            finally:
                self._enforcer.close()

    async def _unless_cut_off(self, job: Coroutine[Any, Any, T]) -> T:
        async def asleep_after(deadline: float) -> NoReturn:
            await asyncio.sleep(deadline - time.monotonic())
            await self._raise_when_asleep()

        if self.deadline is None:
            return await self.handle.unless_revoked(job)
        return await first_completed(
            raise_when_revoked(self.handle.revoked), job, asleep_after(self.deadline)
        )

    async def _output(self, after: int) -> Output:
        while True:
            try:
                asking = self._processes.output(self.session_id, self._reader, after)
                return await self._enforcer.in_time(asking)
            except LinkResetError:
                self._processes = await self._reconnect()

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
            elif output.exit:  # Background children may never stop writing.
                output = output.up_to(end := end or output.last_seq)
            first_seq = output.chunks[0].seq if output.chunks else output.next_seq
            if first_seq > cursor.seq + 1:
                truncated = True
                yield Resync(cursor.at(first_seq - 1).resync_id, "cursor_out_of_window")
            for chunk in output.chunks:
                yield OutputEvent(cursor.at(chunk.seq).id, self._enforcer.admit(chunk))
                self._enforcer.check_output()
                if time.monotonic() - renewed > self._stall_seconds / 10:  # Slow, but not stalled.
                    with suppress(LinkResetError):
                        renewal = self._processes.keep_reading(self.session_id, self._reader)
                        await self._unless_cut_off(renewal)
                    renewed = time.monotonic()
            cursor = cursor.at(output.next_seq - 1)
            if output.exit and cursor.seq == output.last_seq:
                yield Exited(output.exit, truncated)
                return
