"""What the HTTP and the WebSocket relay share: the request as the guest may see it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from spacebox.util.http1 import Headers, values, without

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"transfer-encoding"),
    *(b"upgrade", b"proxy-authenticate", b"proxy-authorization", b"expect"),
}
# An API key in either spelling, or a token of a session or a sandbox.
OUR_SECRET = re.compile(rb"(?:sbk|e2b|dpt|sat|trf)_[0-9a-f]{64}")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


@dataclass(frozen=True)
class ProxiedRequest:
    target: bytes
    # With lower-case names.
    headers: Headers
    # Makes the guest's response headers fit for the origin that they are served on.
    filter_response: Callable[[Headers], Headers]

    @property
    def request_headers(self) -> Headers:
        return [each for each in _end_to_end(self.headers) if not OUR_SECRET.search(each[1])]

    def response_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        valid = [(k.lower(), value) for k, value in headers if not _CONTROL.search(value)]
        return self.filter_response(
            without(_end_to_end(valid), b"date")
        )  # Our server adds its own.


def _end_to_end(headers: Headers) -> Headers:
    listed = {
        each.strip() for each in b",".join(values(headers, b"connection")).lower().split(b",")
    }
    return without(headers, *_HOP_BY_HOP, *listed - {b"host", b"content-length"})
