"""Makes the guest's programs trust the gateway's CA and the operator's roots.

The base snapshot already holds these files, with a CA whose key was thrown away. So a new sandbox
only rewrites their ends.
"""

import binascii
import os
import struct
from _sha1 import sha1  # type: ignore[import-not-found]  # hashlib would load OpenSSL.
from contextlib import suppress

from .identity import overwrite
from .trust_paths import ANCHOR, BUNDLE, JAVA_TRUSTSTORE

_OTHER_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_JKS_HEADER = struct.Struct(">III")
_JKS_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def install(certificates: str, link_name: str) -> None:
    """`link_name` is the name under which OpenSSL looks for the first of them."""
    old, new = _read(ANCHOR), certificates.encode()
    if old == new:
        return
    with suppress(OSError, ValueError):  # A full disk or an odd image must not stop the sandbox.
        if not old:
            for path in (ANCHOR, BUNDLE):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(ANCHOR, f"{os.path.dirname(BUNDLE)}/{link_name}")
            if not os.path.exists(BUNDLE):  # Programs are pointed at it, whatever the distribution.
                overwrite(BUNDLE, b"".join(map(_read, _OTHER_BUNDLES)))
        public = _swap_in_bundle(BUNDLE, old, new)
        for path in filter(os.path.exists, _OTHER_BUNDLES):
            _swap_in_bundle(path, old, new)
        _swap_in_truststore(public, old, new)
        overwrite(ANCHOR, new)


def _swap_in_bundle(path: str, old: bytes, new: bytes) -> bytes:
    """Returns the bundle's other certificates."""
    bundle = _read(path)
    start = bundle.rfind(old) if old else -1
    if start < 0:
        overwrite(path, b"\n" + new, len(bundle))
        return bundle
    rest = bundle[start + len(old) :]
    overwrite(path, rest + new, start)
    return bundle[:start] + rest if rest else bundle[:start]


def _swap_in_truststore(public: bytes, old: bytes, new: bytes) -> None:
    """Java's JKS format: a count, the entries, and a digest. Ours come last."""
    store = _read(JAVA_TRUSTSTORE)
    start = store.rfind(_entries(old, "spacebox")) if old else -1
    if start < 0:
        start, kept, count = 0, _entries(public, "root"), public.count(_BEGIN)
    else:
        kept = store[_JKS_HEADER.size : start]
        count = _JKS_HEADER.unpack_from(store)[2] - old.count(_BEGIN)
    header = _JKS_HEADER.pack(0xFEED_FEED, 2, count + new.count(_BEGIN))
    content = header + kept + _entries(new, "spacebox")
    unchanged = start if store.startswith(header) else 0
    overwrite(JAVA_TRUSTSTORE, content[unchanged:] + sha1(_JKS_SALT + content).digest(), unchanged)


def _entries(certificates: bytes, prefix: str) -> bytes:
    entries = []
    for index, block in enumerate(certificates.split(_BEGIN)[1:]):
        alias, der = f"{prefix}-{index}".encode(), binascii.a2b_base64(block.partition(_END)[0])
        entries += [struct.pack(">IH", 2, len(alias)), alias]
        entries += [struct.pack(">QH5sI", 0, 5, b"X.509", len(der)), der]
    return b"".join(entries)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
