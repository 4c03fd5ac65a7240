"""Decompression of zstd data, which may be hostile."""

import io
import random
import struct
import tracemalloc

import pytest
import zstandard

from spacebox.images.oci.streams import CHUNK, decompressed
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import MIB

SKIPPABLE = struct.pack("<II", 0x184D2A50, 1000) + bytes(1000)


def unzstd(data):
    return decompressed(io.BytesIO(data), "zstd")


def test_frames_are_joined_and_skippable_ones_are_left_out():
    parts = [b"first", b"", random.Random(0).randbytes(2 * CHUNK), bytes(MIB), b"last"]
    stream = unzstd(SKIPPABLE + b"".join(zstandard.compress(part) + SKIPPABLE for part in parts))
    whole = b"".join(parts)
    assert stream.read(7) == whole[:7]
    assert stream.read(2 * MIB) == whole[7:]
    assert stream.read(1) == b""


@pytest.mark.parametrize(
    "last", [zstandard.compress(b"last" * 100), SKIPPABLE], ids=["data", "skippable"]
)
def test_a_frame_that_is_cut_short_anywhere_is_refused(last):
    for length in range(1, len(last)):
        with pytest.raises(InvalidRequestError, match="cut short"):
            unzstd(zstandard.compress(b"first") + last[:length]).read(MIB)


def test_other_data_after_a_frame_is_refused():
    with pytest.raises(InvalidRequestError, match="can't be read"):
        unzstd(zstandard.compress(b"first") + b"not a zstd frame").read(MIB)


def test_a_window_over_128_mib_is_refused():
    def frame(window_log):
        return zstandard.FRAME_HEADER + bytes([0, (window_log - 10) << 3]) + b"\x09\0\0x"

    assert unzstd(frame(27)).read(2) == b"x"
    with pytest.raises(InvalidRequestError, match="too much memory"):
        unzstd(frame(28)).read(2)


def test_one_read_of_a_bomb_takes_little_memory():
    compressor = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(compressor.compress(bytes(MIB)) for _ in range(256)) + compressor.flush()
    tracemalloc.start()
    try:
        assert unzstd(bomb).read(CHUNK) == bytes(CHUNK)
        assert tracemalloc.get_traced_memory()[1] < 40 * MIB
    finally:
        tracemalloc.stop()
