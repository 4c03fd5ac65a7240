"""Calls between the roles, over real TLS on loopback."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import pytest

from spacebox import NotRunningError
from spacebox.model.errors import LinkResetError, OutageError, SpaceboxError
from spacebox.model.sandbox import code
from spacebox.model.sandbox.commands import Chunk
from spacebox.model.sandbox.lifecycle import State, not_running
from spacebox.rpc import client, server, services
from spacebox.rpc.client import Peer
from spacebox.rpc.methods import Service, version_of
from spacebox.rpc.tls import Identity

CLUSTER, API = b"c" * 32, b"s" * 32
EVENTS = [
    code.CodeStarted(),
    code.CodeOutput("stdout", "雪", 1.5),
    code.CodeResult(False, {"json": {"a": [None]}}),
    code.CodeError("n", "v", "t"),
    code.CodeCount(0),
]


class Toy(Protocol):
    async def echo(self, chunk: Chunk, *, fail: str = "") -> Chunk: ...
    async def count(self, data: AsyncIterable[bytes], limit: int) -> int: ...
    def events(self) -> AsyncGenerator[code.CodeEvent, None]: ...


TOY = Service("Toy", Toy)


class Answers:
    def __init__(self):
        self.counted, self.closed = [], asyncio.Event()

    async def echo(self, chunk, fail):
        if fail:
            errors = {"reset": LinkResetError(), "disk": OSError(28, "No space left on device")}
            raise errors.get(fail) or not_running("sbx", State.PAUSED)
        return chunk

    async def count(self, data, limit):
        size = 0
        try:
            async for piece in data:
                if (size := size + len(piece)) > limit:
                    raise LinkResetError
            self.counted.append(size)
        finally:
            self.closed.set()
        return size

    async def events(self):
        try:
            for event in EVENTS:
                yield event
            await asyncio.Event().wait()
        finally:
            self.closed.set()


@asynccontextmanager
async def connected(caller=(API, "api"), trusted=CLUSTER, addressee="node"):
    answers, us, api = Answers(), Identity.of(CLUSTER, "cluster"), Identity.of(API, "api")
    async with server.serving(
        "node", "127.0.0.1:0", us, api.root, {TOY: server.always(answers)}
    ) as port:
        root = Identity.of(trusted, "cluster").root
        peer = Peer(addressee, "it", f"127.0.0.1:{port}", Identity.of(*caller), root)
        try:
            yield peer.stub(TOY), answers
        finally:
            await peer.close()


def test_values_and_errors_arrive_as_they_were():
    async def check():
        async with connected() as (toy, _):
            chunk = Chunk(1, "stderr", bytes(range(256)))
            assert await toy.echo(chunk) == chunk
            with pytest.raises(LinkResetError):
                await toy.echo(chunk, fail="reset")
            with pytest.raises(NotRunningError) as caught:
                await toy.echo(chunk, fail="paused")
            assert caught.value.details["state"] == "paused"
            with pytest.raises(SpaceboxError, match="the host failed: No space left"):
                await toy.echo(chunk, fail="disk")

    asyncio.run(check())


@pytest.mark.parametrize(
    "wrong",
    [
        {"caller": (CLUSTER, "cluster")},
        {"caller": (CLUSTER, "api")},
        {"trusted": b"x" * 32},
        {"addressee": "another"},
    ],
)
def test_only_the_api_is_answered_and_only_the_right_node_is_asked(wrong):
    async def check():
        async with connected(**wrong) as (toy, _):
            with pytest.raises(OutageError):
                await toy.echo(Chunk(1, "stdout", b""))

    asyncio.run(check())


def test_an_upload_that_breaks_off_is_never_taken_for_whole():
    async def pieces(count, then=None):
        for _ in range(count):
            yield bytes(2**20)
        if then:
            raise then

    async def check():
        async with connected() as (toy, answers):
            with pytest.raises(ZeroDivisionError):
                await toy.count(pieces(30, ZeroDivisionError), 2**30)
            await answers.closed.wait()
            with pytest.raises(LinkResetError):
                await toy.count(pieces(10**6), 2**21)
            assert await toy.count(pieces(3), 2**30) == 3 * 2**20
            assert answers.counted == [3 * 2**20]

    asyncio.run(check())


def test_closing_a_stream_closes_it_at_the_node():
    async def check():
        async with connected() as (toy, answers):
            events = toy.events()
            assert [await anext(events) for _ in EVENTS] == EVENTS
            await events.aclose()
            await answers.closed.wait()

    asyncio.run(check())


def test_every_method_of_the_real_protocols_can_travel():
    found = [each for each in vars(services).values() if isinstance(each, Service)]
    assert all(each.methods for each in (*found, *services.GUEST.values()))


def test_a_peer_of_another_version_is_refused_before_anything_is_called(monkeypatch):
    monkeypatch.setattr(client, "VERSION", version_of([TOY]))

    async def check():
        async with connected() as (toy, _):
            with pytest.raises(OutageError, match="different versions"):
                await toy.echo(Chunk(1, "stdout", b""))
            with pytest.raises(OutageError, match="different versions"):
                await anext(toy.events())

    asyncio.run(check())


def test_a_new_field_anywhere_in_a_call_changes_the_version():
    def version(defaults=(), **fields):
        inner = dataclass(type("Inner", (), {"__annotations__": fields, **dict(defaults)}))

        class Deep(Protocol):
            async def call(self, values: dict[str, list[inner | None]]) -> None: ...

        return version_of([Service("Deep", Deep)])

    assert version(a=int) == version(a=int)
    assert version({"a": 1}, a=int) != version({"a": 2}, a=int)
    assert len({version(a=int), version(a=str), version(b=int), version(a=int, b=int)}) == 4


def test_the_version_holds_nothing_of_one_process():
    program = "from spacebox.rpc.services import VERSION; print(VERSION.decode(), end='')"
    assert subprocess.check_output([sys.executable, "-c", program]) == services.VERSION


def test_arguments_travel_by_name():
    method = TOY.methods["echo"]
    request = method.request.dump(None, method.arguments(chunk=Chunk(1, "stdout", b""), fail="x"))
    assert json.loads(request)[1].keys() == {"chunk", "fail"}
