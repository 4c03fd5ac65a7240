"""A sparse file as pieces that can be sent, checked and written in any order.

A piece is a count of runs, each run's offset and length, and then their bytes. Blocks of zeros are
left out, so the pieces depend on what a file holds and not on how its holes are laid out.
"""

import hashlib
import os
import struct
from collections.abc import Iterator

import zstandard

from spacebox.blobs import layout
from spacebox.host import files

_BLOCK = 4096
_BLOCKS = layout.PIECE_BYTES // _BLOCK
_WINDOW = 256 * _BLOCK
_ZEROS = bytes(_BLOCK)
_COUNT, _RUN = struct.Struct(">I"), struct.Struct(">QI")
MAX_DATA_BYTES = _BLOCKS * _BLOCK
_MAX_BYTES = _COUNT.size + _BLOCKS * (_RUN.size + _BLOCK)
MAX_PACKED_BYTES = _MAX_BYTES + 64 * 1024


class DamagedError(Exception):
    """A stored file is damaged. The message is written to follow the file's name."""


def cut(fd: int) -> Iterator[bytes]:
    """An empty one is no piece, but a chance to stop in a long stretch of zeros."""
    runs: list[list[int]] = []
    blocks: list[bytes] = []
    for count, (start, window) in enumerate(_windows(fd), 1):
        for at in range(0, len(window), _BLOCK):
            if _ZEROS.startswith(block := window[at : at + _BLOCK]):
                continue
            if runs and sum(runs[-1]) == start + at:
                runs[-1][1] += len(block)
            else:
                runs.append([start + at, len(block)])
            blocks.append(block)
            if len(blocks) == _BLOCKS:
                yield _take(runs, blocks)
        if count % 64 == 0:
            yield b""
    if blocks:
        yield _take(runs, blocks)


def checksum(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()


def pack(piece: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(piece)


def unpack(packed: bytes, expected: str, fd: int, size: int) -> None:
    """Write it into a file of that size."""
    try:
        if not 0 < zstandard.frame_content_size(packed) <= _MAX_BYTES:
            raise DamagedError("has a piece of the wrong size")
        piece = zstandard.ZstdDecompressor().decompress(packed)
        if checksum(piece) != expected:
            raise DamagedError("does not match its checksum")
        end = _COUNT.size + _COUNT.unpack_from(piece)[0] * _RUN.size
        data = memoryview(piece)[end:]
        for offset, length in _RUN.iter_unpack(piece[_COUNT.size : end]):
            if offset + length > size or length > len(data):
                raise DamagedError("has a piece that lies outside it")
            run, data = data[:length], data[length:]
            while run:
                run = run[os.pwrite(fd, run, offset + length - len(run)) :]
    except (zstandard.ZstdError, struct.error):
        raise DamagedError("can't be unpacked") from None


def _windows(fd: int) -> Iterator[tuple[int, bytes]]:
    done = 0
    for start, end in files.extents(fd):
        start, end = max(start - start % _BLOCK, done), end + -end % _BLOCK
        for offset in range(start, end, _WINDOW):
            yield offset, os.pread(fd, min(_WINDOW, end - offset), offset)
        done = end


def _take(runs: list[list[int]], blocks: list[bytes]) -> bytes:
    piece = b"".join([_COUNT.pack(len(runs)), *(_RUN.pack(*run) for run in runs), *blocks])
    runs.clear()
    blocks.clear()
    return piece
