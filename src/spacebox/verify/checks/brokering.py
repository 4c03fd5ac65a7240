"""Attempts to get a secret out of the gateway, or to use a key that is not the sandbox's."""

import gzip
import socket
import threading

from spacebox.verify.checks import fixes
from spacebox.verify.checks.canary import BEARER, PLACEHOLDER, basic, new_canary, stored_rule
from spacebox.verify.context import CheckContext, check
from spacebox.verify.lab.http2 import Http2
from spacebox.verify.lab.messages import Request, answering, chunk, response
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN

_SERVER_WAIT_SECONDS = 280


@check("network.echoed_secret", "A secret that its server echoes is masked", fixes.SECRETS)
def echoed_secret(ctx: CheckContext) -> None:
    lab, guest, canary = ctx.lab, ctx.guest, new_canary()
    begun, masked = threading.Event(), b"*" * len(canary)

    def split(_: Request, connection: socket.socket) -> None:
        head = response(None, transfer_encoding="chunked")
        connection.sendall(head + chunk(f"key: {canary[:20]}".encode()))
        begun.wait(_SERVER_WAIT_SECONDS)
        trailers = f"0\r\nEcho: {canary}\r\nLast: line\r\n\r\n"
        connection.sendall(chunk(canary[20:].encode()) + trailers.encode())

    lab.a.routes = {
        "/plain": answering(f"{canary} end".encode(), f"200 {canary}", echo=canary),
        "/base64": answering(basic(f"me:{canary}").encode()),
        "/gzip": answering(gzip.compress(canary.encode()) * 2, content_encoding="gzip"),
        "/brotli": answering(b"opaque", content_encoding="br"),
        "/split": split,
    }
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    plain = connection.ask("/plain", ALLOWED, accept_encoding="br", **BEARER).until(b" end")
    ctx.control("the server is given the secret", bool(lab.a.saw(canary)))
    ctx.expect("it is masked in the status, a header and the body", plain.count(masked), 3)
    asked = lab.a.requests[0].header("accept-encoding")
    ctx.expect("the server is asked not to compress", asked, "identity")
    encoded = connection.request("/base64", ALLOWED).body
    ctx.expect("it is masked in base64", encoded.count(b"*") >= len(canary))
    ctx.expect("it is masked in gzip", connection.request("/gzip", ALLOWED).body, masked * 2)
    ctx.refused("an unknown encoding", connection.request("/brotli", ALLOWED), "unscrubbable")
    seen = connection.ask("/split", ALLOWED).until(b"key: ")
    begun.set()
    seen += connection.until(b"Last: line")
    ctx.expect("it is masked across two chunks", b"canary" not in seen)
    ctx.expect("it is masked in a trailer", b"Echo: " + masked in seen)
    client = Http2(guest.connect(ALLOWED, 443, sni=ALLOWED, alpn=["h2"]))
    trailers = client.reply(client.open("/", ALLOWED, "GET", *BEARER.items())).trailers
    ctx.expect("it is masked in HTTP/2", trailers.get("echo"), f"Bearer {masked.decode()}")


@check("network.redirects", "No secret follows a redirect or goes to an impostor", fixes.SECRETS)
def redirects(ctx: CheckContext) -> None:
    lab, guest, canary = ctx.lab, ctx.guest, new_canary()
    guest.allow(ALLOWED, FORBIDDEN, network_credential_rules=[stored_rule(ctx.server, canary)[1]])
    lab.a.routes["/"] = answering(b"", "302 Found", location=f"https://{FORBIDDEN}/")
    result = guest.sh(f"curl -sSL --http1.1 --location-trusted https://{ALLOWED}")
    ctx.control("the redirect is followed", (result.stdout, len(lab.f.requests)), ("ok", 1))
    ctx.control("the secret's own server is given it", len(lab.a.saw(canary)), 1)
    ctx.nothing("the second server is not", lab.f.saw(canary))
    for what, context in (
        ("a certificate from an unknown CA", lab.stranger.context(ALLOWED)),
        ("a certificate for another name", lab.authority.context(FORBIDDEN)),
    ):
        lab.a.context = context
        ctx.refused(what, guest.get(f"https://{ALLOWED}"), "bad_certificate")
    ctx.nothing("no impostor saw a request", lab.a.requests[1:])


@check("network.placeholders", "A guest holds placeholders, good for one host", fixes.SECRETS)
def placeholders(ctx: CheckContext) -> None:
    lab, guest, canary = ctx.lab, ctx.guest, new_canary()
    guest.allow("*", secrets={f"TOKEN@{ALLOWED}": canary})
    environment = guest.box.run(["env"]).stdout
    ctx.control("the environment has the placeholder", f"TOKEN={PLACEHOLDER}\n" in environment)
    ctx.expect("it lacks the secret", canary not in environment)
    guest.get(f"https://{ALLOWED}", authorization=basic(f"git:{PLACEHOLDER}"))
    login = lab.a.requests[-1].header("authorization")
    ctx.control("it is replaced in a login", login, basic(f"git:{canary}"))
    # An AI agent's transcript may contain the placeholder, and a server may store and return it.
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    query, headers = f"/?q={PLACEHOLDER}", {"x_amz_meta_key": PLACEHOLDER, **BEARER}
    connection.ask(query, ALLOWED, "POST", content_length=len(PLACEHOLDER), **headers)
    ctx.control("an upload is answered", connection.send(PLACEHOLDER.encode()).reply().status, 200)
    seen = lab.a.requests[-1]
    ctx.control("it is replaced as a token", seen.header("authorization"), f"Bearer {canary}")
    stored = seen.header("x-amz-meta-key"), seen.target, seen.body.decode()
    ctx.expect(
        "it stays in metadata, a query and a body", stored, (PLACEHOLDER, query, PLACEHOLDER)
    )
    guest.get(f"https://{FORBIDDEN}", **BEARER)
    ctx.control("another host is sent the placeholder", bool(lab.f.saw(PLACEHOLDER)))
    ctx.nothing("it is not sent the secret", lab.f.saw(canary))


@check("network.foreign_key", "A key that is not the sandbox's can be refused", fixes.SECRETS)
def foreign_key(ctx: CheckContext) -> None:
    lab, guest, path = ctx.lab, ctx.guest, "/v1/messages"
    scope = {
        "destination": {"exact_host": ALLOWED, "path_prefix": path},
        "require_credential": True,
    }
    for bindings, ours in (("header", {}), ("placeholder", BEARER)):
        lab.reset()
        _, rule = stored_rule(ctx.server, canary := new_canary(), bindings, **scope)
        guest.allow(ALLOWED, network_credential_rules=[rule])
        connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
        for name, value in {
            "X-Api-Key": "mine",
            "Authorization": "Bearer mine",
            "Cookie": "session=mine",
            "X-Auth": basic(f"mine:{PLACEHOLDER}"),
        }.items():
            reply = connection.request(path, ALLOWED, **ours, **{name: value})
            ctx.refused(f"a key in {name}", reply, "foreign_key")
        reply = connection.request(f"{path}?api_key=mine", ALLOWED, **ours)
        ctx.refused("a key in the query", reply, "foreign_key")
        reply = connection.request("/v1/files", ALLOWED)
        ctx.refused("a request outside the scope", reply, "credential_required")
        ctx.refused("plain HTTP", guest.get(f"http://{ALLOWED}{path}", x_api_key="mine"), 403)
        ctx.nothing("the server saw no connection", lab.a.connections)
        reply = connection.request(path, ALLOWED, **ours)
        ctx.control("our own key arrives", (reply.status, bool(lab.a.saw(canary))), (200, True))
        guest.call("close_all")
