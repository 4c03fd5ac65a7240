"""Streaming decompression by libzstd, which mksquashfs needs anyway."""

import ctypes
import io
from collections.abc import Callable
from typing import Any

from spacebox.model.errors import InvalidRequestError


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("done", ctypes.c_size_t))


class Unzstd(io.RawIOBase):
    """libzstd refuses a frame that needs more than 128 MiB of memory."""

    def __init__(self, more: Callable[[], bytes]) -> None:
        self._more = more
        self._library = library = ctypes.CDLL("libzstd.so.1")
        library.ZSTD_createDStream.restype = ctypes.c_void_p
        library.ZSTD_decompressStream.restype = ctypes.c_ssize_t
        library.ZSTD_getErrorName.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.ZSTD_createDStream())
        self._chunk, self._input = b"", _Buffer()
        self._within_frame = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output = _Buffer(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer))
        while not output.done:
            if self._input.done == self._input.size:
                self._chunk = self._more()
                address = ctypes.cast(ctypes.c_char_p(self._chunk), ctypes.c_void_p)
                self._input = _Buffer(address, len(self._chunk))
                if not self._chunk and not self._within_frame:
                    break
            buffers = ctypes.byref(output), ctypes.byref(self._input)
            result = self._library.ZSTD_decompressStream(self._context, *buffers)
            if result < 0:
                problem = self._library.ZSTD_getErrorName(ctypes.c_ssize_t(result)).decode()
                raise InvalidRequestError(f"the zstd data can't be read: {problem}")
            if not self._chunk and not output.done:
                raise InvalidRequestError("the zstd data is cut short")
            self._within_frame = result > 0
        return int(output.done)

    def close(self) -> None:
        if not self.closed:
            self._library.ZSTD_freeDStream(self._context)
        super().close()
