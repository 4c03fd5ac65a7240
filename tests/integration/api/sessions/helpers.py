import base64
import fcntl
import json
import os
import select
import struct
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from websockets.sync.client import connect

from tests.support.home import SPACEBOX, b64, eventually, installed

GUEST_SERVER = Path(__file__).with_name("guest_server.py")


def serve(box, port, address="127.0.0.1"):
    box.files.upload(GUEST_SERVER, "/tmp/guest_server.py")
    process = box.start(["python3", "/tmp/guest_server.py", address, str(port)])
    assert next(iter(process)).text.startswith("listening")
    return process


def session(api, box, kind, **body):
    response = api.post(f"/v1/sandboxes/{box.id}/{kind}-sessions", json=body)
    assert response.status_code == 201, response.text
    return response.json()


def token_of(made):
    return {"authorization": f"Bearer {made['attach']['token']}"}


def socket_for(server, made, suffix="", **options):
    options = options or {"additional_headers": token_of(made)}
    url = server.url.replace("http", "ws") + made["attach"]["url"] + suffix
    return connect(url, proxy=None, max_size=None, **options)


class Conversation:
    """A terminal over the WebSocket, with no help from the SDK."""

    def __init__(self, socket):
        self.socket, self.text, self.frames = socket, "", []

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, "seq": 1, **fields}))

    def type(self, keys):
        self.send("input", data_base64=b64(keys.encode()))

    def next(self):
        self.frames.append(frame := json.loads(self.socket.recv(120)))
        self.text += base64.b64decode(frame.get("data_base64", "")).decode()
        return frame

    def until(self, kind):
        while (frame := self.next())["type"] != kind:
            pass
        return frame

    def expect(self, text):
        while text not in self.text:
            self.next()


def visit(server, url, method="GET", headers=None, **options):
    """As a client would whose resolver knows that *.localhost is this machine."""
    url = httpx.URL(url)
    headers = {"host": url.netloc.decode(), **(headers or {})}
    target = server.url + url.raw_path.decode()
    return httpx.request(method, target, headers=headers, trust_env=False, timeout=120, **options)


class Screen:
    """The CLI on a real pseudo-terminal, which is its controlling one."""

    def __init__(self, home, *args):
        self.master, self.slave = os.openpty()
        self.resize(100, 30)
        self.modes, self.text = termios.tcgetattr(self.slave), ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = home.spawn(*args, program=["setsid", "--ctty", *SPACEBOX], **streams)

    def resize(self, cols, rows):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HH4x", rows, cols))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def shows(self, text):
        while select.select([self.master], [], [], 0)[0]:
            self.text += os.read(self.master, 65536).decode(errors="replace")
        return text in self.text

    def expect(self, text):
        """Returns all that came before it, and forgets both."""
        with suppress(AssertionError):
            eventually(lambda: self.shows(text))
        before, found, self.text = self.text.partition(text)
        assert found, before
        return before

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


@contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=installed("chromium", "chromium"), args=quiet
        )
        try:
            yield chromium
        finally:
            chromium.close()
