"""The lab's web and DNS servers. They accept anything, and record what reaches them."""

import socket
import ssl
from collections.abc import Iterable
from typing import cast

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import h2.config
import h2.connection
import h2.events
from hyperframe.frame import GoAwayFrame

from spacebox.verify.lab.messages import Fields, Request, Route, read_body, read_fields, response
from spacebox.verify.lab.serving import serve, serve_datagrams


class Site:
    """Serves HTTP on 80 and 8080, TLS on 443 and 8443, a banner on 22, echo on 5432, and UDP."""

    def __init__(self, addresses: Iterable[str], context: ssl.SSLContext) -> None:
        self._default_context = context
        self.reset()
        for address in addresses:
            self.listen(address)

    def listen(self, address: str) -> None:
        for port in (80, 8080, 443, 8443, 22, 5432):
            serve(address, port, self._accept)
        serve_datagrams(address, 443, self._echo_datagram)

    def reset(self) -> None:
        self.context = self._default_context
        # The local port of each accepted connection.
        self.connections: list[int] = []
        self.requests: list[Request] = []
        self.datagrams: list[bytes] = []
        self.open: set[object] = set()
        # Keyed by path, or "*" for any path.
        self.routes: dict[str, Route] = {}

    def saw(self, text: str) -> list[Request]:
        return [each for each in self.requests if text in each.text]

    def _echo_datagram(self, packet: bytes) -> bytes:
        self.datagrams.append(packet)
        return packet

    def _accept(self, connection: socket.socket) -> None:
        port, token, still_open = connection.getsockname()[1], object(), self.open
        self.connections.append(port)
        still_open.add(token)
        try:
            if port in (22, 5432):
                _echo(connection, b"SSH-2.0-lab\r\n" if port == 22 else b"")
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

    def _serve_http1(self, connection: socket.socket) -> None:
        secure = isinstance(connection, ssl.SSLSocket)
        with connection.makefile("rb") as file:
            while line := file.readline():
                method, target, version = line.decode().split()
                request = Request(method, target, read_fields(file), version, secure)
                self.requests.append(request)
                if request.header("expect"):
                    connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                if method != "GET":  # Like many servers, it does not expect a GET to have a body.
                    read_body(file, request)
                route = self.routes.get(target.partition("?")[0]) or self.routes.get("*") or _ok
                if route(request, connection) or request.header("connection") == "close":
                    return

    def _serve_http2(self, connection: socket.socket) -> None:
        """Echo each request's body as it arrives, and end the response with trailers."""
        peer = h2.connection.H2Connection(
            h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        )
        peer.initiate_connection()
        secure = isinstance(connection, ssl.SSLSocket)
        requests: dict[int, Request] = {}
        while data := connection.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    pseudo = dict(headers := cast(Fields, event.headers))
                    request = Request(pseudo[":method"], pseudo[":path"], headers, "HTTP/2", secure)
                    self.requests.append(requests.setdefault(event.stream_id, request))
                    if request.target == "/last":  # Send GOAWAY before the response, as nginx does.
                        connection.sendall(
                            peer.data_to_send() + GoAwayFrame(0, event.stream_id).serialize()
                        )
                    kind = request.header("content-type") or "text/plain"
                    peer.send_headers(event.stream_id, [(":status", "200"), ("content-type", kind)])
                elif isinstance(event, h2.events.DataReceived):
                    peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    peer.send_data(event.stream_id, event.data)
                elif isinstance(event, h2.events.TrailersReceived):
                    requests[event.stream_id].trailers = cast(Fields, event.headers)
                elif isinstance(event, h2.events.StreamEnded):
                    peer.send_data(event.stream_id, b"ok")
                    echo = requests[event.stream_id].header("authorization") or "none"
                    peer.send_headers(
                        event.stream_id, [("grpc-status", "0"), ("echo", echo)], end_stream=True
                    )
            connection.sendall(peer.data_to_send())


def _ok(request: Request, connection: socket.socket) -> None:
    connection.sendall(response().removesuffix(b"ok") if request.method == "HEAD" else response())


def _echo(connection: socket.socket, greeting: bytes) -> None:
    connection.sendall(greeting)
    while data := connection.recv(65536):
        connection.sendall(data)
    connection.sendall(b"bye")


class Resolver:
    """A DNS server that records the names that it is asked for."""

    def __init__(self, address: str, zone: dict[str, list[str]]) -> None:
        self._zone = zone
        self.reset()
        serve_datagrams(address, 53, self._answer)

    def reset(self) -> None:
        self.asked: list[str] = []
        # Maps a name to its records. Each is an address, or "TYPE text".
        self.zone = dict(self._zone)

    def _answer(self, packet: bytes) -> bytes:
        query = dns.message.from_wire(packet)
        question, reply = query.question[0], dns.message.make_response(query)
        name = question.name.to_text(omit_final_dot=True)
        self.asked.append(name)
        if name not in self.zone:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        for record in self.zone.get(name, []):
            kind, _, text = record.partition(" ")
            if not text:
                kind, text = "AAAA" if ":" in record else "A", record
            if dns.rdatatype.from_text(kind) == question.rdtype:
                reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", kind, text))
        return reply.to_wire()
