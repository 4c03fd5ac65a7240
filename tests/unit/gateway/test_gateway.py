"""The gateway's parts that need no guest."""

import asyncio
import base64
import gzip
import itertools
import os
import time
from ipaddress import IPv4Address, IPv4Network
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spacebox import HostError
from spacebox.gateway import fairness
from spacebox.gateway.dns import dns_server
from spacebox.gateway.dns.synthetic_ips import SyntheticIps
from spacebox.gateway.http import http2
from spacebox.gateway.http.messages import ProtocolError, Response
from spacebox.gateway.http.redact import RedactedBody, Redactor
from spacebox.gateway.records import journal
from spacebox.node.network.upstream_config import proxy_from

SECRET = b"s3cret/value+="


@pytest.fixture
def fd():
    with open(os.memfd_create("test"), "r+b") as file:
        yield file.fileno()


@given(
    st.binary(max_size=20),
    st.binary(max_size=20),
    st.lists(st.integers(0, 80), max_size=6),
    st.booleans(),
)
def test_a_secret_is_masked_wherever_the_stream_is_cut(before, after, cuts, encoded):
    data = base64.b64encode(before + SECRET + after) if encoded else before + SECRET + after
    redactor, edges = Redactor((SECRET,), hold_back=True), [0, *sorted(cuts), 999]
    pieces = [redactor.feed(data[a:b]) for a, b in itertools.pairwise(edges)]
    assert b"".join(pieces) + redactor.flush() == redactor.mask(data)
    assert b"*" * len(SECRET) in redactor.mask(data)
    assert len(redactor.mask(data)) == len(data)


def test_what_is_held_back_does_not_depend_on_the_secret():
    sent = {
        len(Redactor((SECRET,), hold_back=True).feed(b"x " + guess)) for guess in (b"s3cr", b"nope")
    }
    assert sent == {2}


def test_a_compressed_response_is_unpacked_in_bounded_pieces_and_must_be_whole():
    packed, head = gzip.compress(bytes(2**25)), Response(200, [(b"Content-Encoding", b"gzip")])
    sizes = [len(piece) for piece in RedactedBody(head, (SECRET,)).feed(packed)]
    assert (sum(sizes), max(sizes)) == (2**25, 2**18)
    body = RedactedBody(head, (SECRET,))
    list(body.feed(packed[:-10]))
    with pytest.raises(ProtocolError, match="cut short"):
        body.finish()


def test_the_journal_is_bounded_and_remembers_destinations_past_its_events(fd):
    writer = journal.Journal(fd)
    request = {"verdict": "allowed", "protocol": "https", "port": 443, "method": "GET"}
    writer.record(host="first.test", path="/a/b/" + '"' * 5000, **request)
    for n in range(journal.EVENTS + 5):
        writer.record(
            verdict="denied", protocol="tcp", host=f"{n}.test", port=1, message="m" * 2000
        )
    journal.Journal(fd).record(host="first.test", path="/a/c", **request | {"method": "PUT"})
    assert os.fstat(fd).st_size <= journal.FILE_BYTES
    events = journal.read_events(fd, 0, 10**6)
    assert [event.sequence for event in events] == list(range(8, journal.EVENTS + 8))
    found = journal.read_contacts(fd)
    assert (found.contacts[0].methods, found.contacts[0].path_prefix) == (("GET", "PUT"), "/a")
    assert not found.complete


def test_a_synthetic_ip_is_never_reassigned_even_after_a_torn_write_or_a_new_range(fd):
    pool, other = (
        IPv4Network("198.18.0.0/24"),
        IPv4Network("198.17.255.255/32").supernet(new_prefix=8),
    )
    first = SyntheticIps(fd).address_for("a.test", pool, 9)
    os.pwrite(fd, b"198.18.0.2 tor", os.fstat(fd).st_size)
    second = SyntheticIps(fd).address_for("b.test", other, 9)
    reread = SyntheticIps(fd)
    assert [reread.name_at(each) for each in (first, second, "198.18.0.2")] == [
        "a.test",
        "b.test",
        None,
    ]
    assert reread.address_for("c.test", pool, 2) not in (first, second)


def test_names_never_run_out_and_no_address_is_given_twice(fd):
    pool, synthetic_ips, given = IPv4Network("198.18.0.0/20"), SyntheticIps(fd), {}
    favourite = synthetic_ips.address_for("favourite.test", pool, 4096)
    for n in range(10_000):
        if n % 3000 == 0:
            synthetic_ips = SyntheticIps(fd)
        assert synthetic_ips.name_at(favourite) == "favourite.test"
        given[synthetic_ips.address_for(f"{n}.test", pool, 4096)] = f"{n}.test"
    assert len(given) == 10_000
    assert [synthetic_ips.name_at(each) for each in given] == [None] * 5905 + [*given.values()][
        5905:
    ]
    assert all(synthetic_ips.was_assigned(IPv4Address(each), pool) for each in given)
    assert not synthetic_ips.was_assigned(IPv4Address([*given][-1]) + 1, pool)
    assert os.fstat(fd).st_size < 4096 * 300


def test_a_full_file_of_the_first_release_keeps_its_names_and_takes_more(fd):
    pool = IPv4Network("198.18.0.0/15")
    old = {str(pool[n + 1]): f"{n}.test" for n in range(4096)}
    os.write(fd, "".join(f"{address} {name}\n" for address, name in old.items()).encode())
    longest = ".".join(["n" * 63] * 4)[:253]
    new = SyntheticIps(fd).address_for(longest, pool, 4096)
    reread = SyntheticIps(fd)
    assert new not in old
    assert [reread.name_at(each) for each in (*old, new)] == [*old.values(), longest]
    assert reread.address_for("0.test", pool, 4096) == "198.18.0.1"


def test_many_busy_tasks_get_no_more_of_the_loop_than_one():
    async def work(counts, name):
        while True:
            until = time.perf_counter() + 0.003
            while time.perf_counter() < until:
                pass
            counts[name] += 1
            await asyncio.sleep(0)

    async def main():
        asyncio.get_running_loop().set_task_factory(fairness.create_task)
        counts, tasks = {"one": 0, "many": 0}, []
        for name, number in (("one", 1), ("many", 50)):
            fairness.current_share.set(fairness.Share())
            tasks += [asyncio.create_task(work(counts, name)) for _ in range(number)]
        while sum(counts.values()) < 200:
            await asyncio.sleep(0)
        return counts

    assert asyncio.run(main())["one"] > 20  # It would be 4.


def test_a_proxy_that_cannot_be_used_is_not_bypassed():
    with pytest.raises(HostError, match="HTTPS_PROXY must be"):
        proxy_from({"HTTPS_PROXY": "socks5://example.com:1080"})
    proxy = proxy_from({"https_proxy": "example.com:3128", "no_proxy": "10.0.0.0/8, .corp.test"})
    hosts = ("10.1.1.1", "corp.test", "a.corp.test", "acorp.test", "11.1.1.1")
    assert [proxy.applies_to(host) for host in hosts] == [False, False, False, True, True]


def frame(kind, payload, stream=0):
    return len(payload).to_bytes(3) + bytes([kind, 0]) + stream.to_bytes(4) + payload


def after_receiving(data):
    """An HTTP/2 server's connection, or the error that ended it."""

    async def main():
        pieces = [b"", http2.PREFACE + frame(4, b"") + data]
        stream = SimpleNamespace(read=lambda: asyncio.sleep(0, pieces.pop()), write=len)
        await (connection := http2.Http2(stream, b"", print)).run()
        return connection.h2

    return asyncio.run(main())


def test_an_http2_peer_cannot_make_us_buffer_without_limit():
    settings = b"".join(code.to_bytes(2) + bytes(4) for code in range(100, 2000))
    assert len(after_receiving(frame(4, settings)).remote_settings) < 16
    for flood in (
        frame(1, bytes(16000), 1) + frame(9, bytes(16000), 1) * 5,
        frame(0, bytes(2**23))[:2000],
    ):
        with pytest.raises(ProtocolError):
            after_receiving(flood)


def test_a_query_of_many_questions_is_not_even_parsed():
    question = b"\1a\0\0\1\0\1"
    packet = bytes(4) + (100).to_bytes(2) + bytes(6) + question * 100
    assert asyncio.run(dns_server.respond(None, packet, datagram=True)) is None
