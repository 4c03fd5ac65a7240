"""The host's link against agents that misbehave, with no VM."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest

from spacebox import RateLimitedError, SpaceboxError, UnavailableError
from spacebox.config.settings import Settings
from spacebox.guest import wire
from spacebox.model.ids import new_id
from spacebox.node.agent.client import Agent
from spacebox.node.agent.files import GuestFiles
from spacebox.node.agent.link import MAX_REQUESTS, AgentFaultError, AgentLink
from spacebox.node.agent.processes import GuestProcesses


def converse(answer, use, *, stale=b"", patience=60):
    """Run `use` on a link whose agent replies with `answer(frame)`. Returns how each side ended."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)

    def fake_agent():
        decoder = wire.Decoder(padded=True)
        with theirs, suppress(OSError):
            while data := theirs.recv(65536):
                decoder.feed(data)
                for frame in iter(decoder.next_frame, None):
                    if frame.header["op"] == "hello":
                        marker = wire.resync_marker(frame.header["nonce"])
                        theirs.sendall(stale + marker + wire.encode(0, {"protocol": 1}))
                    else:
                        theirs.sendall(answer(frame))

    async def connect():
        return ours

    async def main():
        link = await AgentLink.open(connect, patience, resync=True)
        link.start()

        async def serve():
            try:
                await link.wait_for_failure()
            finally:
                await link.close(UnavailableError("closed"))

        serving = asyncio.create_task(serve())
        (used,) = await asyncio.gather(use(Agent(link)), return_exceptions=True)
        await asyncio.wait([serving], timeout=5 if isinstance(used, UnavailableError) else 0)
        serving.cancel()
        return used, (await asyncio.gather(serving, return_exceptions=True))[0]

    threading.Thread(target=fake_agent, daemon=True).start()
    return asyncio.run(main())


def reply(header, data=b""):
    return lambda frame: wire.encode(frame.id, header, data)


def ping(agent):
    return agent.call("ping")


def read_output(agent):
    return GuestProcesses(agent, "user", {}).output("p", "r", 5)


def test_half_a_reply_from_the_last_epoch_is_skipped():
    stale = wire.encode(1, {"old": True}, bytes(1000))[:500]
    frame, _ = converse(reply({"new": True}), ping, stale=stale)
    assert frame.header == {"new": True}


def test_a_guest_that_refuses_a_queued_identity_is_given_up():
    async def use(agent):
        agent.set_identity(new_id("sbx"), Settings(), "certificates")
        await ping(agent)

    refusal = reply({"error": {"code": "internal", "message": "no", "details": {}}})
    _, served = converse(lambda frame: refusal(frame) * (frame.header["op"] == "init"), use)
    assert "refused its new identity" in str(served)


def test_an_older_agents_failure_in_a_deep_tree_says_what_to_do():
    message = "the guest agent failed: RecursionError('maximum recursion depth exceeded')"
    failure = reply({"error": {"code": "internal", "message": message, "details": {}}})
    error, _ = converse(
        failure, lambda a: GuestFiles(a, "u").remove("d", None, None, recursive=True)
    )
    assert (error.status, "rm -r" in error.message) == (412, True)


def test_a_flood_in_place_of_a_greeting_is_cut_off():
    with pytest.raises(AgentFaultError, match="flood"):
        converse(reply({}), ping, stale=bytes(40 * 2**20))


@pytest.mark.parametrize(
    ("answer", "use", "fault"),
    [
        (lambda _: b"garbage" * 10, ping, "not a frame"),
        (lambda _: b"\xf5" + b"\xff" * 12, ping, "more than"),
        (lambda _: wire.encode(999, {}), ping, "never made"),
        (
            reply({"error": {"code": "unauthorized", "message": "", "details": {}}}),
            ping,
            "no sense",
        ),
        (reply({"first_seq": -1, "last_seq": 0, "exit": None}), read_output, "no sense"),
        (reply({"first_seq": 2, "last_seq": 9, "exit": None}), read_output, "no sense"),
        (reply({"first_seq": 6, "last_seq": 9, "exit": None}, b"\x09"), read_output, "no sense"),
        (reply({"entries": []}), lambda a: GuestFiles(a, "user").stat("/", None), "no sense"),
    ],
)
def test_nonsense_ends_the_link(answer, use, fault):
    used, served = converse(answer, use)
    assert isinstance(used, SpaceboxError)
    assert isinstance(served, AgentFaultError)
    assert fault in str(served)


def test_silence_ends_the_link():
    used, served = converse(lambda _: b"", ping, patience=0.2)
    assert isinstance(used, UnavailableError)
    assert "did not answer" in str(served)


def test_answering_only_pings_ends_the_link_too():
    def only_pings(frame):
        return wire.encode(frame.id, {}) if frame.header["op"] == "ping" else b""

    _, served = converse(only_pings, lambda agent: agent.call("stat"), patience=0.4)
    assert "unanswered" in str(served)


def test_waiting_requests_are_bounded():
    async def flood(agent):
        for _ in range(MAX_REQUESTS + 1):
            agent.link.send("stat")

    used, _ = converse(lambda _: b"", flood)
    assert isinstance(used, RateLimitedError)


def test_a_reply_to_a_request_that_is_still_queued_ends_the_link():
    async def queue_large_requests(agent):
        return await asyncio.gather(*(agent.call("write", bytes(2**20)) for _ in range(50)))

    _, served = converse(lambda _: wire.encode(50, {}), queue_large_requests)
    assert "never made" in str(served)


def test_a_frame_of_countless_tiny_chunks_ends_the_link():
    tiny = reply({"first_seq": 6, "last_seq": 10**6, "exit": None}, wire.pack_chunk(1, b"x") * 9999)
    assert isinstance(converse(tiny, read_output)[1], AgentFaultError)
