"""The console's edge, over plain HTTP."""

import json

import httpx
import pytest

from tests.integration.api.console.helpers import as_the_page, new_organization, session
from tests.support.home import detail


def test_only_the_shipped_files_are_served_and_under_a_strict_policy(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        page = client.get("/console")
        policy = page.headers["content-security-policy"]
        assert page.text == client.get("/console/").text
        for part in ("default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"):
            assert part in policy
        assert "unsafe" not in policy
        assert (
            client.get("/console", headers={"if-none-match": page.headers["etag"]}).content == b""
        )
        for path in ("/app.py", "/%2e%2e/app.py", "/pages", "//etc/passwd", "/api", "/%00"):
            assert client.get(f"/console{path}").status_code == 404
        assert client.post("/console").status_code == 404


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_cookie_is_guarded_and_nothing_holds_the_key(server, scheme):
    with as_the_page(server.url) as client:
        origin = {"origin": f"{scheme}://console.example"}
        reply = client.post("/session", json={"key": server.token}, headers=origin)
    cookie = reply.headers["set-cookie"]
    flags = set(cookie.split("; "))
    assert {"HttpOnly", "SameSite=strict"} <= flags
    assert ("Secure" in flags) == cookie.startswith("__Host-") == (scheme == "https")
    assert "domain" not in cookie.lower()
    stored = str(server.query("SELECT * FROM notes")) + server.log
    assert server.token[4:] not in (cookie + reply.text + stored).lower()
    assert reply.json()["token"].partition(".")[2] not in stored


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((b'{"key": "sbk_wrong"}', 401), (b'{"key": "\\ud800"}', 401), (b'{"key": 1}', 400)),
        *((b"\xff", 400), (b"", 400), (b"[" * 1024, 400), (b" " * 1025, 413)),
    ],
    ids=range(7),
)
def test_a_bad_sign_in_sets_no_cookie(server, body, status):
    with as_the_page(server.url) as client:
        reply = client.post("/session", content=body)
    assert (reply.status_code, "set-cookie" in reply.headers) == (status, False)


def test_a_request_needs_the_cookie_and_its_token_and_our_own_page(server):
    with session(server.url, server.token) as ours, session(server.url, server.token) as other:

        def status(changes, method="GET", path="/v1/sandboxes"):
            request = ours.build_request(method, path, json={"key": server.token})
            for name, value in changes.items():
                request.headers.pop(name, None)
                request.headers.update({name: value} if value else {})
            return ours.send(request).status_code

        name = ours.headers["cookie"].partition("=")[0]
        planted = (
            f"{name}={other.headers['cookie'].partition('=')[2]}; {name}=zz; {name}=AB; {name}"
        )
        assert status({"cookie": f"{planted}; {ours.headers['cookie']}"}) == 200
        assert status({"sec-fetch-site": None, "origin": server.url}) == 200
        assert status({"cookie": planted}) == 401
        assert status({"cookie": None, "authorization": f"Bearer {server.token}"}) == 401
        assert status({"x-console-token": other.headers["x-console-token"]}) == 401
        assert status({"x-console-token": "junk"}) == 401
        for route in (("GET", "/v1/sandboxes"), ("POST", "/session"), ("DELETE", "/session")):
            assert status({"x-console-token": None}, *route) == 403
            assert status({"sec-fetch-site": "same-site"}, *route) == 403
            assert status({"sec-fetch-site": None, "origin": "http://127.0.0.1:1"}, *route) == 403
        assert "access-control-allow-origin" not in ours.options("/v1/sandboxes").headers
        assert ours.get(f"{server.url}/v1/sandboxes").status_code == 401
        assert status({}) == 200


def test_a_session_gives_no_key_and_none_of_a_guests_bytes(server, box):
    with session(server.url, server.token) as client:
        for method, path in (
            ("POST", "/admin/api/v1/keys"),
            ("POST", "/admin/api/v1/organizations/default/keys"),
            ("GET", f"/v1/sandboxes/{box.id}/files?path=/etc/passwd"),
            ("GET", "/v1/sessions/any/proxy/"),
            ("GET", "/v1/templates/..%2F..%2Fadmin%2Fapi%2Fv1%2Fkeys"),
        ):
            assert detail(client.request(method, path, json={}), "resource") == "route"
        headers = client.get("/v1/sandboxes").headers
        assert headers["content-security-policy"].startswith("sandbox;")
        assert headers["cache-control"] == "no-store"


def test_the_audit_trail_names_the_key_that_signed_in(server, api, box):
    key = api.post("/admin/api/v1/keys", json={}).json()
    with session(server.url, key["secret"]) as client:
        reply = client.post(f"/v1/sandboxes/{box.id}/commands", json={"command": ["true"]})
    trail = api.get("/admin/api/v1/audit").json()["data"]
    (event,) = [each for each in trail if each["request_id"] == reply.headers["x-request-id"]]
    assert (event["key_id"], event["sandbox_id"]) == (key["id"], box.id)


def test_tenancy_and_rate_limits_hold(server, box):
    name, key = new_organization(server, requests_per_second=0.01, burst=4)
    with session(server.url, key) as client:
        assert client.get("/session").json() == {"organization": name, "operator": False}
        assert client.get("/v1/sandboxes").json()["data"] == []
        assert client.delete(f"/v1/sandboxes/{box.id}").status_code == 404
        assert client.get("/admin/api/v1/nodes").status_code == 403
        assert client.get("/v1/sandboxes").status_code == 429
        assert client.post("/session", json={"key": key}).status_code == 429


@pytest.mark.parametrize(
    "ending", ["sign-out", "revocation", pytest.param("expiry", marks=pytest.mark.slow)]
)
def test_an_ended_session_is_refused_and_its_stream_is_cut(server, api, box, ending):
    key = api.post("/admin/api/v1/keys", json={}).json()
    with session(server.url, key["secret"]) as client:
        body = {"command": ["sleep", "600"], "start": True}
        process = client.post(f"/v1/sandboxes/{box.id}/commands", json=body).json()["process_id"]
        path = f"/v1/sandboxes/{box.id}/processes/{process}"
        with client.stream("GET", f"{path}/tail") as stream:
            assert stream.status_code == 200
            if ending == "sign-out":
                assert "Max-Age=0" in client.delete("/session").headers["set-cookie"]
            elif ending == "revocation":
                api.delete(f"/admin/api/v1/keys/{key['id']}")
            else:
                ((note, value),) = server.query(
                    "SELECT key, value FROM notes ORDER BY created_at DESC LIMIT 1"
                )
                expired = json.dumps(json.loads(value) | {"expires_at": 1})
                server.query("UPDATE notes SET value = ? WHERE key = ?", expired, note)
            assert client.get("/v1/sandboxes").status_code == 401  # With the cookie, as a copy has.
            with pytest.raises(httpx.RemoteProtocolError):
                stream.read()
    api.post(f"{path}:kill")
