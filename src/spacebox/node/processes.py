"""A sandbox's commands, through its agent."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from spacebox.guest import wire
from spacebox.model.values import (
    Chunk,
    Command,
    Exit,
    ExitStatus,
    Output,
    ProcessStatus,
    StreamName,
)
from spacebox.node.agent import Agent, Count, Natural, Reply, Short, Timestamp

_STREAMS: dict[int, StreamName] = {1: "stdout", 2: "stderr"}
_STDIN_BYTES = 256 * 1024
# A long poll that comes back empty sooner than this is padded, or a guest could make us spin.
_MIN_IDLE_SECONDS = 0.2

_Seq = Annotated[int, Field(ge=0, lt=2**38)]


class _Exit(Reply):
    code: Annotated[int, Field(ge=0, le=255)]
    status: ExitStatus
    signal: Annotated[int, Field(ge=1, le=64)] | None
    out_of_memory: bool
    ended_at: Timestamp


class _Status(Reply):
    id: Short
    pid: Natural
    stdin_bytes: Natural
    exit: _Exit | None
    whole: bool = False


class _Running(Reply):
    processes: Annotated[list[_Status], Field(max_length=1024)]


class _Output(Reply):
    first_seq: _Seq
    last_seq: _Seq
    exit: _Exit | None


def _exit(reply: _Exit | None) -> Exit | None:
    return Exit(**reply.model_dump()) if reply else None


def _status(reply: _Status) -> ProcessStatus:
    return ProcessStatus(reply.id, reply.pid, reply.stdin_bytes, _exit(reply.exit))


@dataclass(frozen=True)
class GuestProcesses:
    agent: Agent
    default_user: str
    default_env: dict[str, str]

    async def start(self, process_id: str, command: Command, *, linger: bool) -> ProcessStatus:
        frame = await self.agent.call(
            "start",
            process=process_id,
            argv=command.argv,
            cwd=command.cwd,
            env=self.default_env | command.env,
            user=command.user or self.default_user,
            timeout=command.timeout,
            stdin=command.stdin,
            linger=linger,
        )
        reply = self.agent.parse(_Status, frame.header)
        status = _status(reply)
        if not reply.whole:
            return status
        chunks = self._chunks(frame, 1)
        return replace(status, output=Output(chunks, len(chunks) + 1, len(chunks), status.exit))

    async def status(self, process_id: str) -> ProcessStatus:
        return _status(await self.agent.ask(_Status, "status", process=process_id))

    async def running(self) -> list[ProcessStatus]:
        return [_status(each) for each in (await self.agent.ask(_Running, "running")).processes]

    async def output(self, process_id: str, reader: str, after: int) -> Output:
        asked = time.monotonic()
        frame = await self.agent.call("output", process=process_id, reader=reader, after=after)
        reply = self.agent.parse(_Output, frame.header)
        sent = self._chunks(frame, reply.first_seq)
        next_seq = reply.first_seq + len(sent)
        if not 0 < next_seq <= reply.last_seq + 1 or next_seq <= after <= reply.last_seq:
            raise self.agent.nonsense()
        chunks = [chunk for chunk in sent if chunk.seq > after]
        if not chunks and not (reply.exit and next_seq > reply.last_seq):
            await _pad(asked)
        return Output(chunks, next_seq, reply.last_seq, _exit(reply.exit))

    async def keep_reading(self, process_id: str, reader: str) -> None:
        await self.agent.call("keep_reading", process=process_id, reader=reader)

    async def write_stdin(self, process_id: str, data: bytes, offset: int | None) -> None:
        done = 0
        while done < len(data):
            asked = time.monotonic()
            piece = data[done : done + _STDIN_BYTES]
            position = None if offset is None else offset + done
            reply = await self.agent.ask(Count, "stdin", piece, process=process_id, offset=position)
            done += reply.count
            if reply.count < len(piece):
                await _pad(asked)

    async def close_stdin(self, process_id: str) -> None:
        await self.agent.call("close_stdin", process=process_id)

    async def signal(self, process_id: str, number: int, *, group: bool) -> None:
        await self.agent.call("signal", process=process_id, number=number, group=group)

    async def kill(self, process_id: str) -> None:
        await self.agent.call("kill", process=process_id)

    async def run_quietly(self, process_id: str, command: Command) -> None:
        """Run a command of our own to its end."""
        await self.start(process_id, command, linger=True)
        output = await self.output(process_id, "server", 0)
        while output.exit is None:
            output = await self.output(process_id, "server", output.next_seq - 1)

    def _chunks(self, frame: wire.Frame, first_seq: int) -> list[Chunk]:
        try:
            numbered = enumerate(wire.unpack_chunks(frame.data), first_seq)
        except wire.WireError:
            raise self.agent.nonsense() from None
        return [Chunk(seq, _STREAMS[fd], data) for seq, (fd, data) in numbered]


async def _pad(asked: float) -> None:
    await asyncio.sleep(asked + _MIN_IDLE_SECONDS - time.monotonic())
