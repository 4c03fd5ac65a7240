import pytest
from hypothesis import given
from hypothesis import strategies as st

from spacebox.guest import wire

FRAMES = [wire.Frame(1, {"op": "é"}, b""), wire.Frame(2**32 - 1, {}, bytes(range(256)))]


def decode(pieces, *, padded):
    decoder, frames = wire.Decoder(padded=padded), []
    for piece in pieces:
        decoder.feed(piece)
        frames += iter(decoder.next_frame, None)
    return frames


@pytest.mark.parametrize("padded", [True, False])
def test_frames_survive_any_split(padded):
    stream = b"".join(wire.encode(*frame) for frame in FRAMES)
    assert decode([stream], padded=padded) == FRAMES
    assert decode([bytes([byte]) for byte in stream], padded=padded) == FRAMES


def test_padding_drops_a_frame_cut_at_any_byte():
    hello = wire.encode(0, {"op": "hello"})
    whole = wire.encode(7, {"op": "write"}, hello * 20)  # Its data looks like frames.
    for cut in range(len(whole)):
        frames = decode([whole[:cut], bytes(wire.PADDING_BYTES), hello], padded=True)
        assert frames == [wire.Frame(0, {"op": "hello"}, b"")]


def test_padding_completes_the_largest_frame():
    largest = wire.encode(7, {}, b"x" * (wire.MAX_BODY - 2))
    after = wire.encode(*FRAMES[0])
    assert decode([largest[:13], bytes(wire.PADDING_BYTES), after], padded=True) == FRAMES[:1]


def test_a_huge_frame_is_refused_from_its_prefix():
    with pytest.raises(wire.WireError, match="more than"):
        decode([b"\xf5" + b"\xff" * 12], padded=False)
    with pytest.raises(wire.WireError, match="at most"):
        wire.encode(1, {}, bytes(wire.MAX_BODY))


@pytest.mark.parametrize("header", [b"[]", b"{", b"\xff", b"[" * 100_000])
def test_a_header_must_be_an_object(header):
    frame = b"\xf5" + bytes(4) + len(header).to_bytes(4, "little") + bytes(4) + header + b"\xf6"
    with pytest.raises(wire.WireError, match="header"):
        decode([frame], padded=False)


@given(st.binary())
def test_any_bytes_are_chunks_that_pack_back_or_an_error(data):
    try:
        chunks = wire.unpack_chunks(data)
    except wire.WireError:
        return
    assert b"".join(wire.pack_chunk(*chunk) for chunk in chunks) == data
