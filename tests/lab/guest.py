"""Sockets that live in a real guest, and are driven from the test."""

import http.client
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import dns.message
import h2.config
import h2.connection
import h2.events

GATEWAY = "169.254.64.1"


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    trailers: dict = field(default_factory=dict)

    @property
    def denial(self):
        return self.headers.get("x-spacebox-reason")


class Guest:
    def __init__(self, box):
        self.box = box
        box.files.write("/tmp/probe.py", (Path(__file__).parent / "probe.py").read_bytes())
        self._probe = box.start(["python3", "-S", "/tmp/probe.py"], stdin=True, user="root")
        self._probe.lossless = True
        self._outputs = iter(self._probe)

    def call(self, *request):
        self._probe.write(json.dumps(request) + "\n")
        text = ""
        while not text.endswith("\n"):
            output = next(self._outputs)
            assert output.stream == "stdout", output.text
            text += output.text
        if "errno" in (reply := json.loads(text)):
            raise OSError(reply["errno"], reply["text"])
        return reply["value"]

    def sh(self, script, **options):
        return self.box.run(script, user="root", **options)

    def allow(self, *destinations, deny=(), secrets=None, **policy):
        self.box.network.set(policy, allow=destinations, deny=deny, secrets=secrets)

    def resolve(self, name):
        return self.call("resolve", name)

    def connect(self, host, port, *, sni=False, alpn=("http/1.1",)):
        """With an `sni`, which may be None, the connection is TLS."""
        connection = Connection(self, self.call("connect", host, port))
        if sni is not False:
            connection.issuer = self.call("start_tls", connection.number, sni, alpn)
        return connection

    def datagrams(self, host, port, source_port=0, protocol=0):
        return Connection(self, self.call("datagrams", host, port, source_port, protocol))

    def dig(self, name, kind="A", server=GATEWAY, *, tcp=False):
        query = dns.message.make_query(name, kind).to_wire()
        connection = self.connect(server, 53) if tcp else self.datagrams(server, 53)
        connection.send(len(query).to_bytes(2) * tcp + query)
        return dns.message.from_wire(connection.recv()[2 * tcp :])

    def get(self, url, method="GET", **headers):
        scheme, _, authority, path = f"{url}/".split("/", 3)
        host, _, port = authority.partition(":")
        secure = scheme == "https:"
        connection = self.connect(host, int(port or (443 if secure else 80)), sni=secure and host)
        return connection.request(f"/{path[:-1]}", authority, method, **headers)


class Connection(io.RawIOBase):
    def __init__(self, guest, number):
        self._guest, self.number, self.issuer = guest, number, None
        self._buffered = io.BufferedReader(self, 65536)

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, _):
        """For http.client, which closes it after each response."""
        return type(
            "Kept", (), {"__getattr__": lambda _, n: getattr(self._buffered, n), "close": int}
        )()

    def send(self, data):
        self._guest.call("send", self.number, data.decode("latin-1"))
        return self

    def recv(self, size=65536):
        return self._guest.call("receive", self.number, size).encode("latin-1")

    def until(self, wanted):
        seen = b""
        while wanted not in seen:
            data = self.recv()
            assert data, seen
            seen += data
        return seen

    def drain(self):
        return self._guest.call("drain", self.number)

    def shut(self):
        self._guest.call("shut", self.number)
        return self

    def ask(self, path, host, method="GET", **headers):
        lines = [f"{method} {path} HTTP/1.1", f"Host: {host}"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        return self.send("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def request(self, path, host, method="GET", **headers):
        return self.ask(path, host, method, **headers).reply(method)

    def reply(self, method="GET"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Reply(response.status, response.read(), headers)


class Http2:
    """A client that sends whatever it is told to."""

    def __init__(self, connection):
        options = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.peer = h2.connection.H2Connection(
            h2.config.H2Configuration(header_encoding="utf-8", **options)
        )
        self.peer.initiate_connection()
        self._connection, self.replies, self.ended = connection, {}, set()

    def open(self, path, authority, method="GET", *headers, end=True):
        stream = self.peer.get_next_available_stream_id()
        start = [
            (":method", method),
            (":scheme", "https"),
            (":authority", authority),
            (":path", path),
        ]
        self.peer.send_headers(stream, [*start, *headers], end_stream=end)
        self.replies[stream] = Reply(0)
        return stream

    def until(self, condition):
        while not condition():
            if outgoing := self.peer.data_to_send():
                self._connection.send(outgoing)
            if not (data := self._connection.recv()):
                raise ConnectionResetError
            for event in self.peer.receive_data(data):
                self._note(event)

    def reply(self, stream):
        self.until(lambda: stream in self.ended)
        return self.replies[stream]

    def _note(self, event):
        reply = self.replies.get(getattr(event, "stream_id", None))
        match event:
            case h2.events.ResponseReceived():
                reply.headers = dict(event.headers)
                reply.status = int(reply.headers[":status"])
            case h2.events.DataReceived():
                reply.body += event.data
                self.peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.TrailersReceived():
                reply.trailers = dict(event.headers)
            case h2.events.StreamEnded() | h2.events.StreamReset():
                self.ended.add(event.stream_id)
