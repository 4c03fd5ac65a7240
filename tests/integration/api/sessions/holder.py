"""All that one API key can obtain for a sandbox, to see what outlives the key."""

import socket
import time
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from spacebox.api.e2b.envd.connect import STREAM, frame
from tests.integration.api.sessions.helpers import (
    Conversation,
    session,
    socket_for,
    token_of,
    visit,
)

REVOCATION_SECONDS = 2
# Less than the time between a stream's keep-alives, so one that stays open fails its test.
_READ_SECONDS = 10


class Holder(ExitStack):
    """The guest must run `guest_server.py` on `port`."""

    def __init__(self, server, box, port):
        super().__init__()
        self.server, self.box, self.port = server, box, port
        with server.http() as admin:
            made = admin.post("/admin/api/v1/keys", json={}).json()
        self.key_id, self.key = made["id"], made["secret"]
        self.api = self.enter_context(server.http(self.key))
        self.keyless = self.enter_context(httpx.Client(base_url=server.url, trust_env=False))
        self.path = f"/v1/sandboxes/{box.id}"
        self.link = self.api.post(f"{self.path}/ports/{port}/open").json()["exposure"][
            "preview_url"
        ]
        self.cookie = visit(server, self.link, headers={"accept": "text/html"}).headers[
            "set-cookie"
        ]
        given = self.api.get(f"/sandboxes/{box.id}").json()
        self.envd = {
            "e2b-sandbox-id": given["sandboxID"],
            "x-access-token": given["envdAccessToken"],
        }
        self.traffic = {"e2b-traffic-access-token": given["trafficAccessToken"]}
        self.proxied = session(self.api, box, "port", port=port, protocol="http")
        self.upload_url = self.api.get("/templates/any/files/any").json()["url"]
        self.streams = {}

    def accepted(self):
        """Whether each thing that it was given still works."""
        preview = partial(visit, self.server, self.link.partition("?")[0] + "echo")
        proxy = f"/v1/sessions/{self.proxied['id']}/proxy/echo"
        replies = {
            "key": self.api.get(self.path),
            "access token": self.keyless.get("/health", headers=self.envd),
            "traffic token": preview(headers=self.traffic),
            "session token": self.keyless.get(proxy, headers=token_of(self.proxied)),
            "link": visit(self.server, self.link.replace("/?", "/echo?")),
            "cookie": preview(headers={"cookie": self.cookie.partition(";")[0]}),
            "upload URL": self.keyless.put(self.upload_url, content=bytes(1024)),
        }
        for name, reply in replies.items():
            assert reply.is_success or reply.status_code in (401, 403), (name, reply.text)
        return {name: reply.is_success for name, reply in replies.items()}

    def open_terminal(self):
        made = session(self.api, self.box, "terminal", command=["cat"])
        terminal = Conversation(self._socket("terminal", socket_for(self.server, made)))
        terminal.until("process_started")
        return terminal

    def open_streams(self):
        made = partial(session, self.api, self.box)
        tunnel = made("port", port=self.port, protocol="tcp")
        self._socket("tunnel", socket_for(self.server, tunnel)).recv(60)
        watch = made("file-watch", path="/etc")
        self._socket("watch", socket_for(self.server, watch)).recv(60)
        events = f"/v1/sessions/{watch['id']}/events"
        self._get("events by token", self.keyless, events, token_of(watch))
        self._get("events by key", self.api, f"{self.path}/sessions/{watch['id']}/events")
        self._get("hold", self.api, f"{self.path}/hold")
        proxy = f"/v1/sessions/{self.proxied['id']}/proxy/forever"
        self._get("proxy", self.keyless, proxy, token_of(self.proxied))

        link = httpx.URL(self.link)
        host = {"host": link.netloc.decode()}
        self._get("preview by link", self.keyless, f"/forever?{link.query.decode()}", host)
        self._get("preview by token", self.keyless, "/forever", host | self.traffic)
        self._socket("preview socket", connect(f"ws{self.link[4:]}", sock=self._dial(), proxy=None))

        headers, body = self.envd | {"content-type": STREAM}, frame({"path": "/etc"})
        self._get("E2B watch", self.keyless, "/filesystem.Filesystem/WatchDir", headers, body)
        self._transfers()

    def check_streams_end(self, revoked_at):
        for name, drain in self.streams.items():
            drain()
            assert time.monotonic() - revoked_at < REVOCATION_SECONDS, name

    def _transfers(self):
        upload = self._dial()
        head = f"PUT {self.path}/files?path=/tmp/partial HTTP/1.1\r\nhost: here\r\n"
        head += f"authorization: Bearer {self.key}\r\ncontent-length: 9\r\n\r\n"
        upload.sendall(f"{head}part".encode())

        def refused():
            assert upload.recv(4096).startswith(b"HTTP/1.1 401")

        self.box.run("truncate -s 2G /tmp/endless").check()
        request = self.keyless.stream("GET", "/files?path=/tmp/endless", headers=self.envd)
        download = self.enter_context(request).raise_for_status()

        def cut():
            with pytest.raises(httpx.RemoteProtocolError):
                for _ in download.iter_raw():
                    pass

        self.streams |= {"upload": refused, "download": cut}

    def _dial(self):
        url = httpx.URL(self.server.url)
        return self.enter_context(socket.create_connection((url.host, url.port), _READ_SECONDS))

    def _get(self, name, client, url, headers=None, body=None):
        method, options = "POST" if body else "GET", {"content": body, "timeout": _READ_SECONDS}
        response = self.enter_context(client.stream(method, url, headers=headers, **options))
        assert response.status_code == 200, (name, response.read())

        def drain():
            with pytest.raises(httpx.RemoteProtocolError):  # No client takes a cut for success.
                response.read()

        self.streams[name] = drain

    def _socket(self, name, opened):
        def drain():
            with suppress(ConnectionClosed):
                while True:
                    opened.recv(_READ_SECONDS)

        self.streams[name] = drain
        return self.enter_context(opened)
