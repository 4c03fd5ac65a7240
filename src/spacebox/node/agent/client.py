"""Typed calls to an agent. Each reply is checked strictly before anything else sees it."""

import asyncio
import os
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spacebox.config.settings import Settings
from spacebox.gateway.transport.certificates import LINK_NAME
from spacebox.guest import wire
from spacebox.model.errors import (
    FailedPreconditionError,
    LinkResetError,
    SpaceboxError,
    UnavailableError,
    error_for,
)
from spacebox.model.sandbox.spec import MIB
from spacebox.node.agent.command_clock import CommandClock
from spacebox.node.agent.link import AgentLink
from spacebox.util.tasks import with_timeout

_WRITE_BYTES = 256 * 1024
_KILLS_REMEMBERED = 1024
# The first release's agent walks trees by recursion.
_TOO_DEEP = (
    "the tree is too deep for this sandbox's agent, which is from an earlier release; "
    "run `rm -r`, `mkdir -p` or `tar` in it instead, or create a new sandbox"
)
# A long poll that comes back empty sooner than this is padded, or a guest could make us spin.
_MIN_IDLE_SECONDS = 0.2
_DRAIN_SECONDS = 2
_DRAIN_POLL_SECONDS = 0.005

Natural = Annotated[int, Field(ge=0, lt=2**63)]
Timestamp = Annotated[float, Field(allow_inf_nan=False)]
Short = Annotated[str, Field(max_length=64, pattern=r"^[\w\[\].-]*$")]


class Reply(BaseModel):
    model_config = ConfigDict(frozen=True)


class Count(Reply):
    count: Natural


class _Commands(Reply):
    running: Natural
    started: Natural


class _Refusal(Reply):
    code: Literal[
        "invalid_request",
        "forbidden",
        "not_found",
        "conflict",
        "idempotency_conflict",
        "failed_precondition",
        "rate_limited",
        "service_unavailable",
        "upstream_error",
        "internal",
    ]
    message: Annotated[str, Field(max_length=wire.MAX_BODY)]
    details: dict[Literal["field", "reason", "resource"], Short]


R = TypeVar("R", bound=Reply)


async def pad(asked: float) -> None:
    await asyncio.sleep(asked + _MIN_IDLE_SECONDS - time.monotonic())


class Agent:
    def __init__(self, link: AgentLink) -> None:
        self.link = link
        # A sandbox replaces it with its own, which outlasts each link.
        self.clock = CommandClock()
        # The latest commands that were killed. A start that arrives later must not run one.
        self.killed: deque[str] = deque(maxlen=_KILLS_REMEMBERED)
        self._renewal: asyncio.Future[wire.Frame] | None = None
        # When each request, transfer and connection that is under way began.
        self._under_way: list[float] = []

    async def call(self, op: str, data: bytes = b"", /, **args: Any) -> wire.Frame:
        is_long_poll = op == "watch_read" or (op == "output" and args["reader"])
        with nullcontext() if is_long_poll else self._counted():
            return await self.outcome(self.link.send(op, data, **args))

    async def drain(self) -> None:
        """Let what has only just begun end, or a use that races us would be held up."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._under_way:
            if time.monotonic() >= min(deadline, self._under_way[-1] + _DRAIN_SECONDS):
                return
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._under_way.append(began := time.monotonic())
        try:
            yield
        finally:
            self._under_way.remove(began)

    async def outcome(self, reply: asyncio.Future[wire.Frame]) -> wire.Frame:
        frame = await asyncio.shield(reply)
        if "error" in frame.header:
            refusal = self.parse(_Refusal, frame.header["error"])
            if refusal.code == "internal" and "RecursionError" in refusal.message:
                raise FailedPreconditionError(_TOO_DEEP, field="path")
            details = {str(key): value for key, value in refusal.details.items()}
            raise error_for(refusal.code, refusal.message[:5000], details)
        return frame

    async def ask(self, shape: type[R], op: str, data: bytes = b"", /, **args: Any) -> R:
        return self.parse(shape, (await self.call(op, data, **args)).header)

    async def write_all(self, op: str, data: bytes, offset: int | None, **args: Any) -> None:
        """Into something that takes only as much as it has room for."""
        done = 0
        while done < len(data):
            asked = time.monotonic()
            piece = data[done : done + _WRITE_BYTES]
            position = None if offset is None else offset + done
            reply = await self.ask(Count, op, piece, offset=position, **args)
            done += reply.count
            if reply.count < len(piece):
                await pad(asked)

    @contextmanager
    def open_handle(self, closing_op: str, argument: str) -> Iterator[str]:
        """A name for something to open in the guest, which is closed at the end."""
        name = secrets.token_hex(8)
        try:
            with nullcontext() if closing_op == "watch_close" else self._counted():
                yield name
        finally:
            with suppress(SpaceboxError):  # Not awaited: we may be cancelled, or the VM paused.
                self.link.send(closing_op, **{argument: name})

    def parse(self, shape: type[R], header: object) -> R:
        try:
            return shape.model_validate(header)
        except ValidationError:
            raise self.protocol_error() from None

    def protocol_error(self) -> UnavailableError:
        problem = "the agent sent a reply that makes no sense"
        self.link.fail(problem)
        return UnavailableError(problem)

    async def initialise(self, name: str, certificates: str, settings: Settings) -> None:
        """Give the guest fresh randomness, the time, its identity and the certificates to trust.

        `name` ends in a UUID.
        """
        await self.outcome(self._first_init(name, certificates, settings))

    def introduce(self, name: str, certificates: str, settings: Settings) -> None:
        """The same, but only queued. Whatever is asked later queues behind it."""

        def check(reply: asyncio.Future[wire.Frame]) -> None:
            if not reply.exception() and "error" in reply.result().header:
                self.link.fail("the agent refused its new identity")

        self._first_init(name, certificates, settings).add_done_callback(check)

    def renew(self, name: str, settings: Settings) -> None:
        """The same for a guest that has run before, whose commands are then thawed."""
        self._renewal = self._init(name, settings)

    async def renewed(self) -> None:
        if self._renewal:
            await self.outcome(self._renewal)

    def _first_init(
        self, name: str, certificates: str, settings: Settings
    ) -> asyncio.Future[wire.Frame]:
        return self._init(name, settings, certificates=certificates, certificate_link=LINK_NAME)

    def _init(self, name: str, settings: Settings, **trust: str) -> asyncio.Future[wire.Frame]:
        machine_id = name[-36:].replace("-", "")
        return self.link.send(
            "init",
            os.urandom(64),
            now=time.time(),
            hostname=f"sbx-{machine_id[-12:]}",
            machine_id=machine_id,
            output_cap=settings.output_cap_mib * MIB,
            stall_seconds=settings.reader_stall_seconds,
            **trust,
        )

    async def freeze(self, seconds: float) -> bool:
        """Freeze every command and flush the disk. Nothing more can be asked on this link.

        Returns whether the agent has taken all that was sent. A guest can't hold up its own saving.
        """
        await self.drain()
        with suppress(SpaceboxError, TimeoutError):
            reply = self.link.send("freeze")
            self.link.seal(LinkResetError())
            await with_timeout(self.outcome(reply), seconds)
            return True
        return False

    async def commands(self) -> tuple[int, int]:
        """How many are running, and how many were ever started."""
        reply = await self.ask(_Commands, "activity")
        return reply.running, reply.started

    async def set_clock(self) -> None:
        await self.call("clock", now=time.time())

    async def prepare_for_snapshot(self) -> None:
        """Forget the commands that have ended, freeze the rest, and flush the guest's disk."""
        await self.call("quiesce")

    async def shut_down(self) -> None:
        """End every command, and write the guest's caches to its disk."""
        await self.call("shutdown")
