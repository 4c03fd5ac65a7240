"""Finds the certificates in a PEM bundle, also in one that a crash has torn."""

import binascii
import re

_BLOCK = re.compile(rb"^-----BEGIN ([A-Z0-9 ]+)-----\s[^-]*-----END \1-----\r?\n", re.MULTILINE)
_GATEWAY_NAME = b"spacebox gateway"


def certificates(bundle: bytes) -> list[bytes]:
    """Return each whole certificate, as DER."""
    return [der for block in _blocks(bundle) if (der := _decode(block))]


def without_ours(bundle: bytes, ours: bytes) -> bytes:
    """Remove the gateways' CAs, those of `ours` that follow one, and any damage."""
    blocks = _blocks(bundle)
    markers = sum(line.startswith((b"-----BEGIN", b"-----END")) for line in bundle.split(b"\n"))
    if b"\0" in bundle or markers != 2 * len(blocks):
        bundle = b"".join(blocks)
    elif not bundle.endswith(b"\n"):
        bundle += b"\n"
    gateways = [block for block in blocks if _GATEWAY_NAME in _decode(block)]
    if not gateways:
        return bundle
    # What comes before is the image's, even if the operator has the same root.
    head, _, tail = bundle.partition(gateways[0])
    for block in (*gateways, *_blocks(ours)):
        tail = tail.replace(block, b"")
    return head + tail


def _blocks(bundle: bytes) -> list[bytes]:
    """Return the whole blocks. Those that are not plain certificates are taken on trust."""
    # Where a write was lost, the file has zeros.
    found = _BLOCK.finditer(bundle.replace(b"\0", b"\n") + b"\n")
    return [each[0] for each in found if each[1] != b"CERTIFICATE" or _decode(each[0])]


def _decode(block: bytes) -> bytes:
    """Return the DER, or b"" if the block is not exactly one certificate."""
    try:
        text = b"".join(block.split(b"-----")[2].split())
        der = binascii.a2b_base64(text, strict_mode=True)
        start = 2 + (der[1] & 0x7F)  # The second byte says how many bytes the length takes.
    except (binascii.Error, IndexError):
        return b""
    return der if len(der) == start + int.from_bytes(der[2:start]) else b""
