import os

import pytest

from spacebox.guest import wire
from spacebox.guest.process.spool import SEGMENT_BYTES, Spool, SpoolStore
from spacebox.model.node import PASSIVE_READER

CAP = 8 * SEGMENT_BYTES
PIECE = SEGMENT_BYTES // 4


@pytest.fixture
def make_spool(tmp_path):
    directory = os.open(tmp_path, os.O_DIRECTORY)
    yield lambda patience, disk=2**30: Spool(
        SpoolStore(directory, disk, lambda _: False), CAP, patience
    )
    os.close(directory)


def piece(seq):
    return seq.to_bytes(4) * (PIECE // 4)


def read(spool, name, after):
    first, packed = spool.read(name, after)
    numbered = enumerate(wire.unpack_chunks(packed), first)
    return {seq: data for seq, (_, data) in numbered if seq > after}


def write_until_blocked(spool, limit):
    while spool.last_seq < limit and spool.enforce_limits():
        spool.append(1, piece(spool.last_seq + 1))


def test_without_readers_the_newest_cap_is_kept(make_spool, tmp_path):
    spool = make_spool(lambda: -1)
    write_until_blocked(spool, 200)
    assert spool.enforce_limits()
    assert min(read(spool, "late", 0)) == 200 - CAP // PIECE + 1
    assert len(list(tmp_path.iterdir())) == CAP // SEGMENT_BYTES
    spool.clear()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("disk", [2**30, 2 * SEGMENT_BYTES, 0])
def test_a_live_reader_loses_nothing_whatever_room_the_disk_has(make_spool, disk):
    spool, got = make_spool(lambda: 1000, disk), {}
    while len(got) < 200:
        write_until_blocked(spool, 200)
        assert spool.memory <= 6 * SEGMENT_BYTES
        got |= read(spool, "slow", max(got, default=0))
    assert got == {seq: piece(seq) for seq in range(1, 201)}


def test_a_stalled_reader_stops_holding_the_writer(make_spool):
    patience = [1000]
    spool = make_spool(lambda: patience[0])
    read(spool, "stalled", 0)
    write_until_blocked(spool, 200)
    assert spool.last_seq < 200
    patience[0] = -1
    write_until_blocked(spool, 200)
    assert spool.last_seq == 200


def test_a_reader_can_step_back_to_what_it_was_sent_but_never_got(make_spool):
    spool, cursor = make_spool(lambda: 1000), 0
    while cursor < 100:
        write_until_blocked(spool, 1000)
        cursor = max(read(spool, "first connection", cursor))
    write_until_blocked(spool, 1000)
    assert min(read(spool, "second connection", cursor - 12)) == cursor - 11


def test_a_close_follower_is_sent_each_chunk_once(make_spool):
    spool = make_spool(lambda: 1000)
    for seq in range(1, 5):
        spool.append(2, b"x")
        assert spool.read("follower", seq - 1) == (seq, wire.pack_chunk(2, b"x"))


@pytest.mark.parametrize("awaited", [True, False])
def test_an_onlooker_neither_holds_the_writer_nor_takes_the_first_readers_place(
    make_spool, awaited
):
    spool = make_spool(lambda: patience)
    patience = 1000 if awaited else -1
    write_until_blocked(spool, 2)
    assert spool.has_readers() == awaited
    patience = 1000
    assert min(read(spool, f"{PASSIVE_READER}page", 0)) == 1
    write_until_blocked(spool, 200)
    assert (spool.last_seq < 200, 1 in read(spool, "first", 0)) == (awaited, awaited)
