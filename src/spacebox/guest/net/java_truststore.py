"""Java's JKS format: a count, the entries, and a digest. Our entries come last."""

import struct
from _sha1 import sha1  # type: ignore[import-not-found]  # hashlib would load OpenSSL.
from typing import Any

from ..small_files import overwrite, read
from . import pem

_LIKELY_CERTIFICATES = 4
_HEADER = struct.Struct(">III")
_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_DIGEST_BYTES = 20


class Truststore:
    def __init__(self, path: str, public: bytes, old: bytes) -> None:
        """Keep the file's other entries if it ends in `old`. Otherwise start from `public`."""
        store, ours = _read_if_whole(path), _entries(old, "spacebox")
        if ours and store.endswith(b"".join(ours)):
            self._kept = store[_HEADER.size :].removesuffix(b"".join(ours))
            self._count = _HEADER.unpack_from(store)[2] - len(ours)
        else:
            roots = _entries(public, "root")
            self._kept, self._count = b"".join(roots), len(roots)
            overwrite(path, self._kept, _HEADER.size)
        self._path = path
        # The digest covers the count first, so precompute one for each likely count.
        self._partial_digests = {
            count: self._start_digest(count) for count in range(1, _LIKELY_CERTIFICATES + 1)
        }

    def replace_tail(self, certificates: bytes) -> None:
        entries = _entries(certificates, "spacebox")
        ours, tail = len(entries), b"".join(entries)
        partial = self._partial_digests.get(ours)
        digest = partial.copy() if partial else self._start_digest(ours)
        digest.update(tail)
        overwrite(self._path, tail + digest.digest(), _HEADER.size + len(self._kept))
        overwrite(self._path, self._header(ours), truncate=False)

    def _header(self, ours: int) -> bytes:
        return _HEADER.pack(0xFEED_FEED, 2, self._count + ours)

    def _start_digest(self, ours: int) -> Any:
        return sha1(_SALT + self._header(ours) + self._kept)


def holds(path: str, certificates: bytes) -> bool:
    """Whether the file is whole and has all of these, in any order: keytool reorders entries."""
    store = _read_if_whole(path)
    return all(der in store for der in pem.certificates(certificates))


def _read_if_whole(path: str) -> bytes:
    """Return all but the digest, or b"" if the digest is wrong."""
    store = read(path)
    body = store[:-_DIGEST_BYTES]
    return body if sha1(_SALT + body).digest() == store[-_DIGEST_BYTES:] else b""


def _entries(certificates: bytes, prefix: str) -> list[bytes]:
    entries = []
    for index, der in enumerate(pem.certificates(certificates)):
        alias = f"{prefix}-{index}".encode()
        name = struct.pack(">IH", 2, len(alias)) + alias
        entries.append(name + struct.pack(">QH5sI", 0, 5, b"X.509", len(der)) + der)
    return entries
