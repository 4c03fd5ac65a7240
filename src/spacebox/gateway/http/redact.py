"""Masks secrets that a server echoes. Best effort: a server can always disguise one."""

import base64
import functools
import json
import re
import zlib
from collections.abc import Iterator
from urllib.parse import quote_from_bytes

from spacebox.gateway.http.messages import ProtocolError, Response
from spacebox.gateway.policy.errors import UpstreamError
from spacebox.util.http1 import Headers, tokens, values, without

# Masking shorter secrets would corrupt too much unrelated data.
MIN_SECRET_BYTES = 8
_PIECE_BYTES = 256 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@functools.lru_cache(256)
def encodings(secrets: tuple[bytes, ...]) -> list[bytes]:
    """List the forms in which a server is likely to echo the secrets, longest first."""
    found = set()
    for whole in secrets:
        secret = re.sub(rb"(?i)^(bearer|basic|token) +", b"", whole)
        if len(secret) < MIN_SECRET_BYTES:
            continue
        escaped = json.dumps(secret.decode())[1:-1].encode()
        found |= {secret, escaped, escaped.replace(b"/", b"\\/")}
        found.add(quote_from_bytes(secret, "").encode())
        for shift in range(3):  # In base64, match the characters that depend only on the secret.
            stable = slice((shift * 8 + 5) // 6, (shift + len(secret)) * 8 // 6)
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                found.add(encode(bytes(shift) + secret)[stable])
    return sorted(found, key=lambda each: (-len(each), each))


class Redactor:
    """Masks secrets in a stream of chunks. Lengths never change, so framing stays valid.

    With `hold_back`, the end of a chunk is delayed if it could start a secret. The test is by
    character class, not by the secret itself: a delay would confirm a guessed prefix to the guest.
    Without `hold_back`, only the later part of a split secret is masked.
    """

    def __init__(self, secrets: tuple[bytes, ...], *, hold_back: bool) -> None:
        self._encodings = encodings(secrets)
        self._overlap = len(self._encodings[0]) - 1 if self._encodings else 0
        lowest = 0x20 if any(b" " in each for each in self._encodings) else 0x21
        self._holdable = bytes(range(lowest, 0x7F)) if hold_back else b""
        self._sent = self._held = b""

    def mask(self, data: bytes) -> bytes:
        for each in self._encodings:
            data = data.replace(each, b"*" * len(each))
        return data

    def mask_headers(self, headers: Headers) -> Headers:
        return [(self.mask(name), self.mask(value)) for name, value in headers]

    def feed(self, data: bytes) -> bytes:
        if not self._overlap:
            return data
        pending = self._held + data
        tail = pending[-self._overlap :]
        return self._release(pending, len(tail) - len(tail.rstrip(self._holdable)))

    def flush(self) -> bytes:
        return self._release(self._held, 0)

    def _release(self, pending: bytes, kept: int) -> bytes:
        window, start = self._sent + pending, len(self._sent)
        end = len(window) - kept
        self._sent, self._held = window[max(0, end - self._overlap) : end], window[end:]
        return self.mask(window)[start:end]


class RedactedBody:
    """Redacts a response, decompressing it if the server ignored our Accept-Encoding."""

    def __init__(self, response: Response, secrets: tuple[bytes, ...]) -> None:
        # A gRPC peer may be waiting for a reply to its message, so hold none of it back.
        grpc = b"".join(values(response.headers, b"content-type")).startswith(b"application/grpc")
        self.redactor = Redactor(secrets, hold_back=not grpc)
        codings = [c for c in tokens(response.headers, b"content-encoding") if c != b"identity"]
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if codings else None
        self._begun = False
        if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            message = "the response is in an encoding that can't be searched for secrets"
            raise UpstreamError("unscrubbable", message)
        dropped = (b"content-encoding", b"content-length") if codings else ()
        headers = self.redactor.mask_headers(without(response.headers, *dropped))
        reason = self.redactor.mask(response.reason)
        self.head = Response(response.status, headers, reason, response.has_body)

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._inflater is None:
            yield self.redactor.feed(data)
            return
        self._begun, piece = True, b""
        while data or (len(piece) == _PIECE_BYTES and not self._inflater.eof):
            if self._inflater.eof:  # Another gzip member follows.
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._inflater.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise ProtocolError("the response's compression is damaged") from None
            inflater = self._inflater
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            yield self.redactor.feed(piece)

    def finish(self) -> bytes:
        if self._inflater and self._begun and not self._inflater.eof:
            raise ProtocolError("the response's compression is cut short")
        return self.redactor.flush()
