"""Makes the guest's programs trust the gateway's CA and the operator's roots.

The base snapshot already holds these files, with a CA whose key was discarded. Our certificates
come last in each, so a new sandbox only rewrites the tails, at offsets that the agent remembers.
"""

import binascii
import os
import struct
from _sha1 import sha1  # type: ignore[import-not-found]  # hashlib would load OpenSSL.
from contextlib import suppress
from typing import Any

from ..small_files import Stamp, overwrite, read, stamp
from .trust_paths import ANCHOR, BUNDLE, JAVA_TRUSTSTORE

_OTHER_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_FILES = (ANCHOR, BUNDLE, JAVA_TRUSTSTORE, *_OTHER_BUNDLES)
_LIKELY_CERTIFICATES = 4
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_JKS_HEADER = struct.Struct(">III")
_JKS_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


class _Truststore:
    """Java's JKS format: a count, the entries, and a digest. Ours come last."""

    def __init__(self, public: bytes, old: bytes) -> None:
        store = read(JAVA_TRUSTSTORE)
        start = store.rfind(_entries(old, "spacebox")) if old else -1
        if start < 0:
            kept, self._count = _entries(public, "root"), public.count(_BEGIN)
            overwrite(JAVA_TRUSTSTORE, kept, _JKS_HEADER.size)
        else:
            kept = store[_JKS_HEADER.size : start]
            self._count = _JKS_HEADER.unpack_from(store)[2] - old.count(_BEGIN)
        self._kept = kept
        # The digest covers the count first, so precompute one for each likely count.
        self._partial_digests = {
            ours: self._start_digest(ours) for ours in range(1, _LIKELY_CERTIFICATES + 1)
        }

    def replace_tail(self, certificates: bytes) -> None:
        ours, entries = certificates.count(_BEGIN), _entries(certificates, "spacebox")
        partial = self._partial_digests.get(ours)
        digest = partial.copy() if partial else self._start_digest(ours)
        digest.update(entries)
        overwrite(JAVA_TRUSTSTORE, entries + digest.digest(), _JKS_HEADER.size + len(self._kept))
        overwrite(JAVA_TRUSTSTORE, self._header(ours), truncate=False)

    def _header(self, ours: int) -> bytes:
        return _JKS_HEADER.pack(0xFEED_FEED, 2, self._count + ours)

    def _start_digest(self, ours: int) -> Any:
        return sha1(_JKS_SALT + self._header(ours) + self._kept)


class TrustInstaller:
    def __init__(self) -> None:
        # The offsets and the truststore are valid as long as the files have these stamps.
        self._stamps: list[Stamp] = []
        self._tail_offsets: dict[str, int] = {}
        self._truststore: _Truststore | None = None

    def install(self, certificates: str, link_name: str) -> None:
        """`link_name` is the hashed name by which OpenSSL looks up the first certificate."""
        old, new = read(ANCHOR), certificates.encode()
        if old == new:
            return
        with suppress(OSError, ValueError):  # A full disk or an odd image must not stop a sandbox.
            stamps, self._stamps = self._stamps, []
            if self._truststore is None or stamps != list(map(stamp, _FILES)):
                self._truststore = self._scan(old, link_name)
            for path, end in self._tail_offsets.items():
                overwrite(path, new, end)
            self._truststore.replace_tail(new)
            overwrite(ANCHOR, new)
            self._stamps = list(map(stamp, _FILES))

    def _scan(self, old: bytes, link_name: str) -> _Truststore:
        if not old:
            for path in (ANCHOR, BUNDLE):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(ANCHOR, f"{os.path.dirname(BUNDLE)}/{link_name}")
            if not os.path.exists(BUNDLE):  # The environment names it on every distribution.
                overwrite(BUNDLE, b"".join(map(read, _OTHER_BUNDLES)))
        # Several of these names may be links to one file.
        paths = map(os.path.realpath, [BUNDLE, *filter(os.path.exists, _OTHER_BUNDLES)])
        public = {path: _remove_certificates(path, old) for path in dict.fromkeys(paths)}
        self._tail_offsets = {path: len(text) for path, text in public.items()}
        return _Truststore(next(iter(public.values())), old)


def _remove_certificates(path: str, ours: bytes) -> bytes:
    """Remove our certificates from a bundle, and return what is left."""
    bundle = read(path)
    start = bundle.rfind(ours) if ours else -1
    start, rest = (len(bundle), b"\n") if start < 0 else (start, bundle[start + len(ours) :])
    overwrite(path, rest, start)
    return bundle[:start] + rest


def _entries(certificates: bytes, prefix: str) -> bytes:
    entries = []
    for index, block in enumerate(certificates.split(_BEGIN)[1:]):
        alias, der = f"{prefix}-{index}".encode(), binascii.a2b_base64(block.partition(_END)[0])
        entries += [struct.pack(">IH", 2, len(alias)), alias]
        entries += [struct.pack(">QH5sI", 0, 5, b"X.509", len(der)), der]
    return b"".join(entries)
