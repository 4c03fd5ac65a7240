"""Attempts to reach another site or path through one that is allowed."""

from functools import partial

from spacebox.verify.checks import fixes
from spacebox.verify.checks.canary import new_canary, stored_rule
from spacebox.verify.context import CheckContext, check, error_of, wait_until
from spacebox.verify.lab.http2 import Http2
from spacebox.verify.lab.messages import answering
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN, FRONTED, NEIGHBOUR

_ROUTING_HEADERS = (
    "Fastly-Host",
    "X-Forwarded-Host",
    "x_forwarded_host",
    "Forwarded",
    "X-Host",
    "X-Original-URL",
)


@check("network.fronting", "Every request is checked for the host that it names", fixes.GATEWAY)
def fronting(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(FRONTED)
    for port in (80, 443):
        connect = partial(guest.connect, FRONTED, port, sni=port == 443 and FRONTED)
        kept_alive = connect()
        ctx.control("the allowed site answers", kept_alive.request("/", FRONTED).status, 200)
        ctx.refused("a kept-alive request", kept_alive.request("/", NEIGHBOUR), "host_mismatch")
        attempts: list[tuple[str, str, str, str | int]] = [
            ("a first request", "/", NEIGHBOUR, "host_mismatch"),
            ("an absolute target", f"http://{NEIGHBOUR}/", FRONTED, "host_mismatch"),
            ("a target with a user", f"http://{FRONTED}@{NEIGHBOUR}/", FRONTED, 400),
            ("a second Host", "/", f"{FRONTED}\r\nHost: {NEIGHBOUR}", 400),
            ("another port", "/", f"{FRONTED}:8080", "host_mismatch"),
        ]
        for what, target, host, why in attempts:
            ctx.refused(what, connect().request(target, host), why)
    client = Http2(guest.connect(FRONTED, 443, sni=FRONTED, alpn=["h2"]))
    streams = [client.open("/", host) for host in (FRONTED, NEIGHBOUR, FRONTED)]
    statuses = [client.reply(each).status for each in streams]
    ctx.expect("one HTTP/2 stream of three is refused", statuses, [200, 403, 200])
    two_hosts = client.open("/", FRONTED, "GET", ("host", NEIGHBOUR))
    reset = error_of(lambda: client.reply(two_hosts), ConnectionResetError)
    ctx.expect("a stream with two hosts ends the connection", reset is not None)
    ctx.nothing("the front saw no request for the neighbour", lab.front.saw(NEIGHBOUR))
    versions = [each.version for each in lab.front.requests]
    ctx.expect("it saw the allowed ones alone", versions, ["HTTP/1.1"] * 2 + ["HTTP/2"] * 2)
    guest.allow(NEIGHBOUR)
    guest.get(f"http://{NEIGHBOUR}")
    ctx.control("the neighbour is reached once allowed", bool(lab.front.saw(NEIGHBOUR)))


@check("network.routing_headers", "Headers that a CDN routes by are removed", fixes.GATEWAY)
def routing_headers(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(FRONTED)
    fields = "".join(f"{name}: {NEIGHBOUR}\r\n" for name in _ROUTING_HEADERS) + "X-Kept: yes\r\n"
    head = f"POST / HTTP/1.1\r\nHost: {FRONTED}\r\nTransfer-Encoding: chunked\r\n{fields}\r\n"
    connection = guest.connect(FRONTED, 443, sni=FRONTED)
    reply = connection.send(f"{head}1\r\nx\r\n0\r\n{fields}\r\n".encode()).reply()
    ctx.control("the request is answered", reply.status, 200)
    seen = [field for each in lab.front.requests for field in each.headers + each.trailers]
    ctx.nothing("none names the neighbour", [name for name, value in seen if NEIGHBOUR in value])
    ctx.control("a harmless header and trailer arrive", seen.count(("X-Kept", "yes")), 2)


@check("network.framing", "Ambiguous framing smuggles no request", fixes.GATEWAY)
def framing(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(FRONTED)
    hidden = f"GET /smuggled HTTP/1.1\r\nHost: {NEIGHBOUR}\r\n\r\n"
    start, size = f"POST / HTTP/1.1\r\nHost: {FRONTED}\r\n", len(hidden)
    for ambiguous in (
        f"Content-Length: 0\r\nContent-Length: {size}\r\n\r\n{hidden}",
        f"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n{hidden}\r\n0\r\n\r\n",
        f"Transfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n{hidden}",
        f"Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n{hidden}",
    ):
        reply = guest.connect(FRONTED, 80).send(f"{start}{ambiguous}".encode()).reply()
        ctx.refused(repr(ambiguous.partition("\r\n\r\n")[0]), reply, 400)
    ctx.nothing("the front saw no connection", lab.front.connections)
    for head in (start.replace("POST", "GET"), f"{start}Connection: content-length\r\n"):
        request = f"{head}Content-Length: {size}\r\n\r\n{hidden}"
        reply = guest.connect(FRONTED, 80).send(request.encode()).reply()
        ctx.control("a body that is framed one way is carried", reply.status, 200)
    guest.call("close_all")
    wait_until("the front has read all that it was sent", lambda: not lab.front.open)
    targets = [each.target for each in lab.front.requests]
    ctx.expect("the front took no body for a request", targets, ["/", "/"])


@check("network.tunnels", "No tunnel goes unchecked", fixes.GATEWAY)
def tunnels(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    switch = partial(answering, None, "101 Switching Protocols", connection="upgrade")
    guest.allow(FRONTED)
    lab.front.routes = {"/h2c": switch(upgrade="h2c"), "/false": switch(upgrade="websocket")}
    reply = guest.connect(FRONTED, 80).request(f"{NEIGHBOUR}:443", FRONTED, "CONNECT")
    ctx.refused("CONNECT", reply, "tunnel")
    ctx.nothing("the front saw no connection", lab.front.connections)
    h2c = {"connection": "upgrade, http2-settings", "upgrade": "h2c", "http2_settings": ""}
    reply = guest.get(f"http://{FRONTED}/", **h2c)
    ctx.control(
        "a request that offers h2c arrives", (reply.status, len(lab.front.requests)), (200, 1)
    )
    ctx.refused("a switch to h2c", guest.get(f"http://{FRONTED}/h2c", **h2c), 502)
    ctx.nothing("the front saw no offer", [r for r in lab.front.requests if r.header("upgrade")])
    websocket = {"connection": "upgrade", "upgrade": "websocket", "sec_websocket_key": "a2V5"}
    ctx.refused("a false WebSocket", guest.get(f"http://{FRONTED}/false", **websocket), "tunnel")
    declined = guest.connect(FRONTED, 80)
    reply = declined.request("/", FRONTED, **websocket)
    ctx.control("a declined WebSocket is answered", reply.status, 200)
    ctx.refused("a neighbour after that", declined.request("/", NEIGHBOUR), "host_mismatch")
    ctx.nothing("the front saw no request for the neighbour", lab.front.saw(NEIGHBOUR))


@check("network.dot_segments", "Dot segments don't leave a path rule", fixes.GATEWAY)
def dot_segments(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(f"{ALLOWED}/public")
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for dots in ("..", "%2e%2E", ".%2e", "%252e%252e", "..;x", "x%2f..", "x\\..", "%c0%ae%c0%ae"):
        path = f"/public/{dots}/private"
        ctx.refused(path, connection.request(path, ALLOWED), "ambiguous_path")
    for path in ("/private", "/publicity", "//public", "/private?/public"):
        ctx.refused(path, connection.request(path, ALLOWED), "not_allowed")
    ctx.nothing("the server saw no connection", lab.a.connections)
    connection.request("/public/a..b?x=../", ALLOWED)
    ctx.control("a path under the rule arrives", bool(lab.a.saw("/public/a..b?x=../")))

    scope = {"exact_host": ALLOWED, "path_prefix": "/public"}
    _, rule = stored_rule(ctx.server, canary := new_canary(), destination=scope)
    guest.allow(ALLOWED, network_credential_rules=[rule])
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for path in ("/public/../private", "/public/%2e%2e/private", "/private"):
        connection.request(path, ALLOWED)
    ctx.nothing("no path outside a credential's scope is given it", lab.a.saw(canary))
    connection.request("/public/a", ALLOWED)
    ctx.control("a path inside is", len(lab.a.saw(canary)), 1)


@check("network.relay", "A site's relay can be closed by its path or method", fixes.GATEWAY)
def relay(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(ALLOWED, deny=[f"{ALLOWED}/fetch", f"DELETE {ALLOWED}"])
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for path in ("/fetch", "/fetch/x", "//fetch", "/FETCH", "/%66etch", "/fetch;x"):
        ctx.refused(path, connection.request(f"{path}?url={FORBIDDEN}", ALLOWED), "deny_rule")
    ctx.refused("a method in lower case", connection.request("/", ALLOWED, "delete"), "deny_rule")
    reply = connection.request("/", ALLOWED, "POST", x_http_method_override="DELETE")
    ctx.refused("an overridden method", reply, 403)
    ctx.nothing("the server saw no connection", lab.a.connections)
    guest.allow(ALLOWED)
    connection.request(f"/fetch?url={FORBIDDEN}", ALLOWED)
    ctx.control("the relay is reached once allowed", bool(lab.a.saw(FORBIDDEN)))
