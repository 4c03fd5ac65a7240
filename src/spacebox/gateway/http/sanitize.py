"""Rebuilds each message from the parts we understand, so that no server parses it differently."""

import base64
import hashlib
import re
from dataclasses import dataclass

from spacebox.gateway.http.messages import Request, Response
from spacebox.gateway.policy.decisions import RequestLine, Target
from spacebox.gateway.policy.errors import DeniedError, MalformedError, UpstreamError
from spacebox.model.network import hostnames
from spacebox.model.network.policy import HOP_BY_HOP
from spacebox.util.http1 import Headers, tokens, values, without

MAX_HEADERS = 256

_METHOD = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}")
_ORIGIN_FORM = re.compile(rb"/[!\"$-~]*")
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_NOT_FORWARDED = {name.encode() for name in HOP_BY_HOP - {"trailer"}} | {b"host"}
# Headers that can make a CDN or a framework serve another site or path.
_ROUTING = re.compile(
    rb"forwarded|proxy|(x-)?(forwarded|original|rewrite|fastly|envoy|akamai|fly|middleware)-.*"
    rb"|.*-(host|hostname|host-override|vhost|authority|original-url|deployment-url)"
    rb"|cf-(connecting-ip|worker|resolve-override)|alt-used"
)
_NOT_ROUTING = re.compile(rb"fastly-key|x-(amz|goog|ms)-meta-.*")
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@dataclass(frozen=True)
class Sanitized:
    request: Request
    request_line: RequestLine
    # The host that the request names, if any.
    claim: str | None
    claimed_port: int | None
    websocket: bool


def sanitize_request(request: Request) -> Sanitized:
    if not _METHOD.fullmatch(request.method):
        raise MalformedError("the method is not a token")
    if len(request.headers) > MAX_HEADERS:
        raise MalformedError(f"the request has more than {MAX_HEADERS} headers")
    if request.method.upper() == b"CONNECT":
        raise DeniedError("tunnel", "CONNECT is refused, since a tunnel can't be checked")
    path, authorities = request.target, [*request.authorities]
    if absolute := _ABSOLUTE_FORM.fullmatch(path):
        authorities.append(absolute[1])
        path = absolute[2] if absolute[2].startswith(b"/") else b"/" + absolute[2]
    if not _ORIGIN_FORM.fullmatch(path) and (request.method, path) != (b"OPTIONS", b"*"):
        raise MalformedError("the request's target is not a path")
    try:
        claims = {hostnames.split_authority(each.decode("latin-1")) for each in authorities}
    except ValueError:
        raise MalformedError("the Host is not a well-formed name or address") from None
    hosts, ports = {host for host, _ in claims}, {port for _, port in claims if port}
    if len(hosts) > 1 or len(ports) > 1:
        raise DeniedError("host_mismatch", "the request names two different hosts")
    websocket = _is_websocket(request)
    # Any other upgrade, including h2c, is declined by dropping its headers.
    host = next(iter(hosts), None)
    headers = sanitize_fields(request.headers, host)
    if websocket:
        headers += _WEBSOCKET
    if b"trailers" in tokens(request.headers, b"te"):
        headers.append((b"te", b"trailers"))
    return Sanitized(
        request=Request(request.method, path, [], headers, request.has_body),
        request_line=RequestLine(request.method.decode(), path.partition(b"?")[0].decode()),
        claim=host,
        claimed_port=next(iter(ports), None),
        websocket=websocket,
    )


def authority_for(sanitized: Sanitized, target: Target, *, secure: bool) -> bytes:
    """Check that the request is for `target`, and return the Host header to send."""
    other_host = sanitized.claim not in (None, target.host)
    other_port = sanitized.claimed_port not in (None, target.port)
    if other_host or other_port:
        claimed = hostnames.join_authority(sanitized.claim or "", sanitized.claimed_port)
        message = f"the request is for {claimed}, but its connection is to {target}"
        raise DeniedError("host_mismatch", message)
    implied = sanitized.claim or target.port == (443 if secure else 80)
    port = sanitized.claimed_port if implied else target.port
    return hostnames.join_authority(target.host, port).encode()


def refuse_method_override(request: Request) -> None:
    overridden = any(_normalized(name) in _METHOD_OVERRIDES for name, _ in request.headers)
    if overridden or re.search(rb"[?&;](_|%5f)method=", request.target, re.IGNORECASE):
        message = "the request overrides its method, and a rule applies"
        raise DeniedError("ambiguous_method", message)


def sanitize_fields(headers: Headers, host: str | None = None) -> Headers:
    """Drop hop-by-hop and routing fields, except those that name the request's own `host`."""
    return [
        (name, value)
        for name, value in _end_to_end(headers)
        if not _ROUTING.fullmatch(normalized := _normalized(name))
        or _NOT_ROUTING.fullmatch(normalized)
        or (normalized.endswith(b"-host") and value.decode("latin-1") == host)
    ]


def sanitize_response(response: Response) -> Response:
    # Alt-Svc would make the client try HTTP/3 over UDP.
    headers = without(_end_to_end(response.headers), b"alt-svc")
    if values(response.headers, b"transfer-encoding"):
        headers = without(headers, b"content-length")
    if response.status == 101:
        headers += _WEBSOCKET
    return Response(response.status, headers, response.reason, response.has_body)


def check_switch(sanitized: Sanitized, response: Response) -> None:
    """Deny a 101 unless it correctly answers a WebSocket handshake, since it opens a tunnel."""
    key = b"".join(values(sanitized.request.headers, b"sec-websocket-key"))
    proof = base64.b64encode(hashlib.sha1(key + _WEBSOCKET_GUID).digest())
    if not (
        sanitized.websocket
        and tokens(response.headers, b"upgrade") == [b"websocket"]
        and values(response.headers, b"sec-websocket-accept") == [proof]
    ):
        raise UpstreamError("tunnel", "the server switched to a protocol that can't be checked")


def _is_websocket(request: Request) -> bool:
    return (
        request.method == b"GET"
        and not request.has_body
        and b"websocket" in tokens(request.headers, b"upgrade")
        and len(values(request.headers, b"sec-websocket-key")) == 1
    )


def _end_to_end(headers: Headers) -> Headers:
    named = set(tokens(headers, b"connection")) - {b"content-length"}
    return [
        header
        for header in headers
        if (name := _normalized(header[0])) not in _NOT_FORWARDED
        and name not in named
        and (name != b"content-length" or b"_" not in header[0])
    ]


def _normalized(name: bytes) -> bytes:
    """Normalize a header name. Some servers treat _ as -."""
    return name.lower().replace(b"_", b"-")
