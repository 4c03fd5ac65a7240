"""Finds the certificates in a PEM bundle, also in one that a crash has torn."""

import binascii
import re

_BLOCK = re.compile(rb"^-----BEGIN ([A-Z0-9 ]+)-----\s[^-]*-----END \1-----\r?\n", re.MULTILINE)
_GATEWAY_NAME = b"spacebox gateway"


def certificates(bundle: bytes) -> list[bytes]:
    """Return each whole certificate, as DER."""
    return [der for _, der in _blocks(bundle) if der]


def without_ours(bundle: bytes, ours: bytes) -> bytes:
    """Remove the gateways' CAs, those of `ours` that follow one, and any damage."""
    blocks = _blocks(bundle)
    markers = sum(line.startswith((b"-----BEGIN", b"-----END")) for line in bundle.split(b"\n"))
    if b"\0" in bundle or markers != 2 * len(blocks):
        bundle = b"".join(text for text, _ in blocks)
    elif not bundle.endswith(b"\n"):
        bundle += b"\n"
    gateways = [text for text, der in blocks if _GATEWAY_NAME in der]
    if not gateways:
        return bundle
    # What comes before is the image's, even if the operator has the same root.
    head, _, tail = bundle.partition(gateways[0])
    for text in gateways + [text for text, _ in _blocks(ours)]:
        tail = tail.replace(text, b"")
    return head + tail


def _blocks(bundle: bytes) -> list[tuple[bytes, bytes]]:
    """Return each whole block's text, and its DER if it is a certificate."""
    blocks = []
    # Where a write was lost, the file has zeros.
    for match in _BLOCK.finditer(bundle.replace(b"\0", b"\n") + b"\n"):
        text, label = match.group(0, 1)
        if label != b"CERTIFICATE":
            blocks.append((text, b""))
        elif der := _decode(text):
            blocks.append((text, der))
    return blocks


def _decode(block: bytes) -> bytes:
    """Return the DER, or b"" if the block is not exactly one certificate."""
    try:
        text = b"".join(block.split(b"-----")[2].split())
        der = binascii.a2b_base64(text, strict_mode=True)
        start = 2 + (der[1] & 0x7F)  # The second byte says how many bytes the length takes.
    except (binascii.Error, IndexError):
        return b""
    return der if len(der) == start + int.from_bytes(der[2:start]) else b""
