"""Servers that record what reaches them. They are as gullible as they can be."""

import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import h2.config
import h2.connection
import h2.events
from hyperframe.frame import GoAwayFrame


def background(job, *args):
    def quietly():
        with suppress(OSError, ValueError):
            job(*args)

    threading.Thread(target=quietly, daemon=True).start()


def serve(address, port, handle):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=1024)

    def one(connection):
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handle(connection)

    def accept():
        while True:
            background(one, listener.accept()[0])

    background(accept)


def serve_datagrams(address, port, answer):
    endpoint = socket.socket(
        socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
    )
    endpoint.bind((address, port))

    def receive():
        while True:
            packet, sender = endpoint.recvfrom(65535)
            endpoint.sendto(answer(packet), sender)

    background(receive)


@dataclass
class Request:
    method: str
    target: str
    headers: list
    version: str
    secure: bool
    body: bytes = b""
    trailers: list = field(default_factory=list)

    def header(self, name):
        return next((value for each, value in self.headers if each.lower() == name), None)

    @property
    def text(self):
        """All that any front might route by, or any server read a key from."""
        return repr((self.target, self.headers, self.trailers))


class Site:
    """HTTP on 80 and 8080, TLS on 443 and 8443, a greeting on 22, an echo on 5432, and UDP."""

    def __init__(self, addresses, context):
        self.context = context
        self.reset()
        for address in addresses:
            for port in (80, 8080, 443, 8443, 22, 5432):
                serve(address, port, self._accept)
            serve_datagrams(address, 443, lambda packet: self.datagrams.append(packet) or packet)

    def reset(self):
        self.connections, self.requests, self.datagrams, self.open = [], [], [], set()
        # By path, what writes the response: a function of the request and the socket.
        self.routes = {}

    def saw(self, text):
        return [each for each in self.requests if text in each.text]

    def _accept(self, connection):
        port, token, still_open = connection.getsockname()[1], object(), self.open
        self.connections.append(port)
        still_open.add(token)
        try:
            if port in (22, 5432):
                _echo(connection, b"SSH-2.0-lab\r\n" * (port == 22))
            elif port in (443, 8443):
                with self.context.wrap_socket(connection, server_side=True) as secured:
                    h2 = secured.selected_alpn_protocol() == "h2"
                    (self._serve_http2 if h2 else self._serve_http1)(secured)
            elif connection.recv(3, socket.MSG_PEEK) == b"PRI":
                self._serve_http2(connection)
            else:
                self._serve_http1(connection)
        finally:
            still_open.discard(token)

    def _serve_http1(self, connection):
        with connection.makefile("rb") as file:
            while line := file.readline():
                method, target, version = line.decode().split()
                request = Request(
                    method, target, _fields(file), version, isinstance(connection, ssl.SSLSocket)
                )
                self.requests.append(request)
                if request.header("expect"):
                    connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                if method != "GET":  # Like many servers, it does not expect a GET to have a body.
                    _read_body(file, request)
                route = self.routes.get(target.partition("?")[0]) or self.routes.get("*")
                if (route or _plain)(request, connection) or request.header(
                    "connection"
                ) == "close":
                    return

    def _serve_http2(self, connection):
        """Echoes each body as it comes, and ends with trailers."""
        peer = h2.connection.H2Connection(
            h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        )
        peer.initiate_connection()
        requests = {}
        while data := connection.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    pseudo = dict(event.headers)
                    secure = isinstance(connection, ssl.SSLSocket)
                    request = Request(
                        pseudo[":method"], pseudo[":path"], event.headers, "HTTP/2", secure
                    )
                    self.requests.append(requests.setdefault(event.stream_id, request))
                    if request.target == "/last":  # As nginx does, before its last response.
                        connection.sendall(
                            peer.data_to_send() + GoAwayFrame(0, event.stream_id).serialize()
                        )
                    kind = request.header("content-type") or "text/plain"
                    peer.send_headers(event.stream_id, [(":status", "200"), ("content-type", kind)])
                elif isinstance(event, h2.events.DataReceived):
                    peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    peer.send_data(event.stream_id, event.data)
                elif isinstance(event, h2.events.TrailersReceived):
                    requests[event.stream_id].trailers = event.headers
                elif isinstance(event, h2.events.StreamEnded):
                    peer.send_data(event.stream_id, b"ok")
                    echo = requests[event.stream_id].header("authorization") or "none"
                    peer.send_headers(
                        event.stream_id, [("grpc-status", "0"), ("echo", echo)], end_stream=True
                    )
            connection.sendall(peer.data_to_send())


def response(body=b"ok", status="200 OK", **headers):
    lines = [f"HTTP/1.1 {status}", *(f"{k.replace('_', '-')}: {v}" for k, v in headers.items())]
    length = [] if body is None else [f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *length, "", ""]).encode() + (body or b"")


def answering(*args, **headers):
    return lambda _, connection: connection.sendall(response(*args, **headers))


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def _plain(request, connection):
    connection.sendall(response()[: -2 if request.method == "HEAD" else None])


def _echo(connection, greeting):
    connection.sendall(greeting)
    while data := connection.recv(65536):
        connection.sendall(data)
    connection.sendall(b"bye")


def _fields(file):
    rows = iter(lambda: file.readline().decode("latin-1").strip(), "")
    return [(name, value.strip()) for name, _, value in (row.partition(":") for row in rows)]


def _read_body(file, request):
    if request.header("content-length"):
        request.body = file.read(int(request.header("content-length")))
    elif request.header("transfer-encoding"):
        while size := int(file.readline(), 16):
            request.body += file.read(size + 2)[:-2]
        request.trailers = _fields(file)


class Resolver:
    def __init__(self, address, zone):
        self._zone = zone
        self.reset()
        serve_datagrams(address, 53, self._answer)

    def reset(self):
        self.asked = []
        # By name, its records: an address, or "TYPE text".
        self.zone = dict(self._zone)

    def _answer(self, packet):
        query = dns.message.from_wire(packet)
        question, reply = query.question[0], dns.message.make_response(query)
        name = question.name.to_text(omit_final_dot=True)
        self.asked.append(name)
        if name not in self.zone:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        for record in self.zone.get(name, []):
            kind, text = (
                record.split(" ", 1)
                if " " in record
                else ("AAAA" if ":" in record else "A", record)
            )
            if dns.rdatatype.from_text(kind) == question.rdtype:
                reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", kind, text))
        return reply.to_wire()


class Proxy:
    """A company's proxy, which wants a login, and tunnels to anything but port 80."""

    def __init__(self, address, zone):
        self._zone = zone
        self.lines = []
        serve(address, 3128, self._accept)

    def _accept(self, client):
        with client.makefile("rb", buffering=0) as file:
            method, target, _ = file.readline().decode().split()
            login = dict(_fields(file)).get("Proxy-Authorization")
        self.lines.append(f"{method} {target}")
        if login != "Basic dXNlcjpwQHNz" or target.endswith(":80"):
            client.sendall(response(b"", "403 Forbidden"))
        elif method != "CONNECT":
            client.sendall(response(b"proxied", connection="close"))
        else:
            host, _, port = target.rpartition(":")
            with socket.create_connection((self._zone.get(host, [host])[0], int(port))) as server:
                client.sendall(response(None))
                background(_copy, client, server)
                _copy(server, client)


class Socks:
    """A user's SOCKS5 proxy. It wants a login only while `login` is set."""

    PORT = 1080

    def __init__(self, addresses, zone):
        self._zone = zone
        self.reset()
        for address in addresses:
            serve(address, self.PORT, self._accept)

    def reset(self):
        # Who connected, and where each asked to go.
        self.clients, self.asked, self.login = [], [], None

    def _accept(self, client):
        def take(size):
            if len(data := client.recv(size, socket.MSG_WAITALL) if size else b"") < size:
                raise ConnectionResetError
            return data

        def counted():
            return take(take(1)[0])

        self.clients.append(client.getpeername()[0])
        method = 2 if self.login else 0
        offered = take(1) and counted()
        client.sendall(bytes([5, method if method in offered else 255]))
        if self.login:
            wrong = (take(1) and counted().decode(), counted().decode()) != self.login
            client.sendall(bytes([1, wrong]))
            if wrong:
                return
        host = counted().decode() if take(4)[3] == 3 else socket.inet_ntoa(take(4))
        port = int.from_bytes(take(2))
        self.asked.append(f"{host}:{port}")
        with socket.create_connection((self._zone.get(host, [host])[0], port)) as server:
            # In one piece with the reply, which a client must not read past.
            client.sendall(
                bytes([5, 0, 0, 1, *bytes(6)]) + (server.recv(99) if port == 22 else b"")
            )
            background(_copy, client, server)
            _copy(server, client)


def _copy(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)
