"""Controls sockets inside a real guest, through `probe.py`."""

import http.client
import io
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, cast

import dns.message
import dns.name

from spacebox.client.policy.policies import Destinations, Secrets
from spacebox.client.results import Result
from spacebox.client.sync import Sandbox
from spacebox.host.isolation.netns_helper import GATEWAY_ADDRESS


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    trailers: dict[str, str] = field(default_factory=dict)

    @property
    def denial(self) -> str | None:
        return self.headers.get("x-spacebox-reason")


class Guest:
    def __init__(self, box: Sandbox, launcher: Sequence[str] = ()) -> None:
        """`launcher` is a command that runs the probe, as in another namespace."""
        self.box = box
        box.files.write("/tmp/probe.py", (Path(__file__).parent / "probe.py").read_bytes())
        argv = [*launcher, "python3", "-S", "/tmp/probe.py"]
        self._probe = box.start(argv, stdin=True, user="root")
        self._probe.lossless = True
        self._outputs = iter(self._probe)

    def call(self, *request: object) -> Any:
        """Call a function of `probe.py` in the guest."""
        self._probe.write(json.dumps(request) + "\n")
        text = ""
        while not text.endswith("\n"):
            output = next(self._outputs, None)
            if output is None or output.stream != "stdout":
                raise RuntimeError(f"the guest's probe ended: {output.text if output else ''}")
            text += output.text
        if "errno" in (reply := json.loads(text)):
            raise OSError(reply["errno"], reply["text"])
        return reply["value"]

    def sh(self, script: str, **options: Any) -> Result:
        return self.box.run(script, user="root", **options)

    def allow(
        self,
        *destinations: Any,
        deny: Destinations = (),
        secrets: Secrets | None = None,
        **policy: Any,
    ) -> None:
        self.box.network.set(policy, allow=destinations, deny=deny, secrets=secrets)

    def resolve(self, name: str) -> list[str]:
        return list(self.call("resolve", name))

    def connect(
        self,
        host: str,
        port: int,
        *,
        sni: str | Literal[False] | None = False,
        alpn: Sequence[str] = ("http/1.1",),
    ) -> "Connection":
        """Open a TCP connection. Passing `sni` starts TLS; None starts it with no server name."""
        connection = Connection(self, self.call("connect", host, port))
        if sni is not False:
            connection.issuer = self.call("start_tls", connection.number, sni, alpn)
        return connection

    def datagrams(
        self, host: str, port: int, source_port: int = 0, protocol: int = 0
    ) -> "Connection":
        return Connection(self, self.call("datagrams", host, port, source_port, protocol))

    def dig(
        self,
        name: str | dns.name.Name,
        kind: str = "A",
        server: str = GATEWAY_ADDRESS,
        *,
        tcp: bool = False,
    ) -> dns.message.Message:
        query = dns.message.make_query(name, kind).to_wire()
        if tcp:  # Each message has a two-byte length prefix.
            answer = self.connect(server, 53).send(len(query).to_bytes(2) + query).recv()[2:]
        else:
            answer = self.datagrams(server, 53).send(query).recv()
        return dns.message.from_wire(answer)

    def get(self, url: str, method: str = "GET", **headers: object) -> Reply:
        scheme, _, authority, path = f"{url}/".split("/", 3)
        host, _, port = authority.partition(":")
        secure = scheme == "https:"
        connection = self.connect(host, int(port or (443 if secure else 80)), sni=secure and host)
        return connection.request(f"/{path[:-1]}", authority, method, **headers)


class _KeptOpen(io.BufferedReader):
    def close(self) -> None:
        """Do nothing: http.client closes its file after each response."""


class Connection(io.RawIOBase):
    def __init__(self, guest: Guest, number: int) -> None:
        self._guest, self.number = guest, number
        self.issuer: str | None = None
        self._buffered = _KeptOpen(self, 65536)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return self._buffered

    def send(self, data: bytes) -> Self:
        self._guest.call("send", self.number, data.decode("latin-1"))
        return self

    def recv(self, size: int = 65536) -> bytes:
        return str(self._guest.call("receive", self.number, size)).encode("latin-1")

    def until(self, wanted: bytes) -> bytes:
        seen = b""
        while wanted not in seen:
            if not (data := self.recv()):
                raise EOFError(f"the connection ended before {wanted!r}, with {seen[-200:]!r}")
            seen += data
        return seen

    def drain(self) -> list[int]:
        """Read to the end. Return the number of bytes, and whether the close was clean."""
        return list(self._guest.call("drain", self.number))

    def shut(self) -> Self:
        self._guest.call("shut", self.number)
        return self

    def ask(self, path: str, host: str, method: str = "GET", **headers: object) -> Self:
        lines = [f"{method} {path} HTTP/1.1", f"Host: {host}"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        return self.send("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def request(self, path: str, host: str, method: str = "GET", **headers: object) -> Reply:
        return self.ask(path, host, method, **headers).reply(method)

    def reply(self, method: str = "GET") -> Reply:
        response = http.client.HTTPResponse(cast(socket.socket, self), method=method)
        response.begin()
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Reply(response.status, response.read(), headers)
