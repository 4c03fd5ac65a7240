import hashlib
import json
import os
import re
import signal
import socket
import subprocess

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.integration.api.sessions.helpers import (
    Conversation,
    browser,
    serve,
    session,
    socket_for,
    token_of,
    visit,
)
from tests.support.home import detail

PORT = 8100
HTML = {"accept": "text/html"}


@pytest.fixture(scope="module")
def site(shared_server):
    process = serve(shared_server.resident, PORT)
    yield
    process.kill()


@pytest.fixture
def proxy(api, box, site):
    made = session(api, box, "port", port=PORT, protocol="http")
    yield made
    box.ports.close(PORT)


def cookie_for(server, url):
    response = visit(server, url, headers=HTML)
    assert response.status_code == 303
    return {"cookie": response.headers["set-cookie"].partition(";")[0]}


def test_the_proxy_passes_any_request_and_keeps_the_api_to_itself(server, api, proxy):
    body = os.urandom(3 * 2**20)
    headers = token_of(proxy) | {"cookie": "console=1", "x-key": server.token, "x-mine": "yes"}
    url = proxy["attach"]["url"] + "/echo/a%2Fb?token=theirs&x=%20"
    for content in (body, iter([body[:10], body[10:]])):
        response = api.request("PROPFIND", url, headers=headers, content=content)
        seen = response.json()
        assert (seen["method"], seen["path"]) == ("PROPFIND", "/echo/a%2Fb?token=theirs&x=%20")
        assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    assert (seen["headers"]["host"], seen["headers"]["x-mine"]) == (f"localhost:{PORT}", "yes")
    assert not re.search("dpt_|sbk_|console", json.dumps(seen))
    assert response.headers["content-security-policy"] == "sandbox"
    assert not {"set-cookie", "clear-site-data"} & set(response.headers)

    assert api.get(url).status_code == 400  # An API key is no session token.
    in_url = api.get(f"{url}&t={proxy['attach']['token']}", headers=token_of(proxy))
    assert in_url.status_code == 400


def test_a_guest_that_answers_badly_is_a_502_or_a_cut(api, box, proxy):
    url, headers = proxy["attach"]["url"], token_of(proxy)
    assert api.get(f"{url}/garbage", headers=headers).json()["error"]["code"] == "upstream_error"
    with pytest.raises(httpx.RemoteProtocolError):
        api.get(f"{url}/cut", headers=headers)
    silent = session(api, box, "port", port=1, protocol="http")
    response = api.get(silent["attach"]["url"], headers=token_of(silent))
    assert (response.status_code, detail(response, "reason")) == (502, "port_closed")
    box.ports.close(1)


def test_the_proxy_carries_websockets(server, proxy):
    token = proxy["attach"]["token"]
    with socket_for(server, proxy, "/ws", subprotocols=["chat", token]) as client:
        assert client.subprotocol == "chat"
        assert token not in client.recv(60)
        for message in ("h\u00e9llo", os.urandom(300_000)):
            client.send(message)
            assert client.recv(60) == message
        client.send("bye")
        with pytest.raises(ConnectionClosed) as closed:
            client.recv(60)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4000, "done")
    with socket_for(server, proxy, "/ws", subprotocols=[token]) as client:
        assert client.subprotocol == token
    with pytest.raises(InvalidStatus, match="401"):
        socket_for(server, proxy, "/ws", subprotocols=["chat"])


@pytest.mark.parametrize("how", ["revoke", "close"])
def test_revoking_a_session_or_closing_its_port_cuts_connections(api, box, proxy, how):
    url, headers = proxy["attach"]["url"], token_of(proxy)
    with api.stream("GET", f"{url}/forever", headers=headers) as response:
        pieces = response.iter_bytes()
        assert next(pieces) == b"hi"
        box.revoke_session(proxy["id"]) if how == "revoke" else box.ports.close(PORT)
        with pytest.raises(httpx.RemoteProtocolError):
            next(pieces)
    assert api.get(url, headers=headers).status_code == (401 if how == "revoke" else 409)


def test_raw_tcp_through_a_session_and_through_spacebox_port(server, api, box):
    # It answers only once the client has ended its half.
    digest = """
import hashlib, socket
listener = socket.create_server(("::1", 8101), family=socket.AF_INET6)
print("listening", flush=True)
while connection := listener.accept()[0]:
    with connection:
        connection.sendall(hashlib.file_digest(connection.makefile("rb"), "sha256").digest())
"""
    process, data = box.start(["python3", "-c", digest]), os.urandom(2**21)
    next(iter(process))
    made = session(api, box, "port", port=8101, protocol="tcp")
    with socket_for(server, made) as client:
        talk = Conversation(client)
        assert talk.next()["type"] == "attached"
        client.send(b"abc")
        talk.send("close_stdin")
        assert hashlib.sha256(b"abc").digest() in list(client)

    with server.spawn("port", box.id, "0:8101", stderr=subprocess.PIPE) as forwarder:
        local = int(re.search(rb":(\d+) ->", forwarder.stdout.readline())[1])
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", local)) as client:
                client.sendall(data)
                client.shutdown(socket.SHUT_WR)
                assert client.makefile("rb").read() == hashlib.sha256(data).digest()
        process.kill()
        process.wait()
        client = socket.create_connection(("127.0.0.1", local))
        with client, pytest.raises(ConnectionResetError):
            client.recv(1)
        forwarder.send_signal(signal.SIGINT)
        assert b"nothing in the sandbox listens on port 8101" in forwarder.stderr.read()
    assert forwarder.returncode == 0
    box.ports.close(8101)


def test_a_guest_that_ends_its_half_first_still_gets_the_rest(server, box):
    count = """
import socket
listener = socket.create_server(("127.0.0.1", 8102))
print("listening", flush=True)
connection = listener.accept()[0]
connection.shutdown(socket.SHUT_WR)
print(len(connection.makefile("rb").read()))
"""
    process = box.start(["python3", "-c", count])
    next(iter(process))
    with server.spawn("port", box.id, "0:8102") as forwarder:
        local = int(re.search(rb":(\d+) ->", forwarder.stdout.readline())[1])
        with socket.create_connection(("127.0.0.1", local)) as client:
            assert client.recv(1) == b""
            client.sendall(bytes(1000))
        result = process.wait()
        forwarder.send_signal(signal.SIGINT)
    assert result.stdout.split()[-1] == "1000"
    box.ports.close(8102)


def test_a_preview_is_private_until_it_is_made_public(server, box, site):
    bare = f"http://{PORT}-{box.id}.localhost/echo"
    assert visit(server, bare).status_code == 404
    link = server.cli("preview", box.id, str(PORT)).stdout.decode().strip()
    assert visit(server, bare).status_code == 401
    assert visit(server, link[:-1] + "x", headers=HTML).status_code == 401
    cookie = cookie_for(server, link)
    assert visit(server, bare, headers={"cookie": link.partition("?")[2]}).status_code == 401

    response = visit(server, bare, headers={"cookie": f"a=1; {cookie['cookie']}"})
    assert response.json()["headers"]["cookie"] == "a=1"
    assert response.headers.get_list("set-cookie") == ["theirs=1; Path=/"]
    assert "clear-site-data" not in response.headers
    assert visit(server, link.replace("/?", "/echo?a=1&")).json()["path"] == "/echo?a=1"
    by_key = visit(server, bare, headers={"authorization": f"Bearer {server.token}"})
    assert "authorization" not in by_key.json()["headers"]
    other = server.cli("keys", "create", "--org", "previews").stdout.decode().strip()
    assert visit(server, bare, headers={"authorization": f"Bearer {other}"}).status_code == 401
    foreign = cookie | {"origin": f"http://80-sbx-{'0' * 36}.localhost"}
    assert visit(server, bare, "POST", foreign).status_code == 403
    framed = cookie | {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"}
    loaded = cookie | {"referer": f"http://80-sbx-{'0' * 36}.localhost/"}
    assert [visit(server, bare, headers=each).status_code for each in (framed, loaded)] == [
        403,
        403,
    ]
    own = cookie | {"origin": f"http://80-{box.id}.localhost"}
    assert visit(server, bare, "POST", own).status_code == 200
    # The API is not on this origin.
    assert "File not found" in visit(server, bare.replace("echo", "healthz"), headers=cookie).text

    assert "?" not in box.ports.open(PORT, public=True).preview_url
    assert visit(server, bare).status_code == 200
    box.ports.close(PORT)
    assert (visit(server, bare).status_code, box.ports.list()) == (404, [])
    box.ports.open(PORT)
    assert visit(server, bare, headers=cookie).status_code == 401
    assert visit(server, link).status_code == 401
    box.ports.close(PORT)


def test_a_request_wakes_a_sandbox_where_its_policy_allows(server):
    box = server.create(idle_timeout=3600)
    serve(box, PORT, "0.0.0.0")
    link = box.ports.open(PORT).preview_url
    box.suspend()
    assert visit(server, link.partition("?")[0]).status_code == 401
    assert box.refresh().state == "suspended"
    assert visit(server, link).status_code == 200

    sleeper = server.create()
    link = sleeper.ports.open(PORT).preview_url
    sleeper.pause()
    assert "is paused" in visit(server, link).text


def test_in_a_browser_one_sandboxs_page_reaches_neither_another_nor_the_api(
    server, box, fresh, site
):
    serve(fresh, PORT)
    victim = box.ports.open(PORT).preview_url
    with browser() as chromium:
        page = chromium.new_page()
        assert page.goto(victim).ok
        assert page.evaluate("[location.search, document.cookie, document.referrer]") == [""] * 3
        fetch = "url => fetch(url, {credentials: 'include'}).then(r => r.status, () => 'refused')"
        opens = """url => new Promise(done => {
            const socket = new WebSocket(url);
            socket.onopen = () => done(true);
            socket.onerror = () => done(false);
        })"""
        origin = page.url
        assert page.evaluate(fetch, origin + "echo") == 200
        assert page.evaluate(opens, origin.replace("http", "ws") + "ws")

        page.goto(fresh.ports.open(PORT).preview_url)
        assert page.evaluate(fetch, origin + "echo") == "refused"
        assert not page.evaluate(opens, origin.replace("http", "ws") + "ws")
        assert page.evaluate(fetch, server.url + "/healthz") == "refused"
    box.ports.close(PORT)
