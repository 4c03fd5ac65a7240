"""Servers that record what reaches them. They are as gullible as they can be."""

import socket
import ssl
from collections.abc import Iterable
from typing import cast

import h2.config
import h2.connection
import h2.events
from hyperframe.frame import GoAwayFrame

from spacebox.verify.lab.messages import Fields, Request, Route, read_body, read_fields, response
from spacebox.verify.lab.serving import serve, serve_datagrams


class Site:
    """HTTP on 80 and 8080, TLS on 443 and 8443, a greeting on 22, an echo on 5432, and UDP."""

    def __init__(self, addresses: Iterable[str], context: ssl.SSLContext) -> None:
        self._usual_context = context
        self.reset()
        for address in addresses:
            self.listen(address)

    def listen(self, address: str) -> None:
        for port in (80, 8080, 443, 8443, 22, 5432):
            serve(address, port, self._accept)
        serve_datagrams(address, 443, self._echo_datagram)

    def reset(self) -> None:
        self.context = self._usual_context
        # The port of each.
        self.connections: list[int] = []
        self.requests: list[Request] = []
        self.datagrams: list[bytes] = []
        self.open: set[object] = set()
        # By path, or "*" for any.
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
                route = self.routes.get(target.partition("?")[0]) or self.routes.get("*") or _plain
                if route(request, connection) or request.header("connection") == "close":
                    return

    def _serve_http2(self, connection: socket.socket) -> None:
        """Echoes each body as it comes, and ends with trailers."""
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
                    requests[event.stream_id].trailers = cast(Fields, event.headers)
                elif isinstance(event, h2.events.StreamEnded):
                    peer.send_data(event.stream_id, b"ok")
                    echo = requests[event.stream_id].header("authorization") or "none"
                    peer.send_headers(
                        event.stream_id, [("grpc-status", "0"), ("echo", echo)], end_stream=True
                    )
            connection.sendall(peer.data_to_send())


def _plain(request: Request, connection: socket.socket) -> None:
    connection.sendall(response()[: -2 if request.method == "HEAD" else None])


def _echo(connection: socket.socket, greeting: bytes) -> None:
    connection.sendall(greeting)
    while data := connection.recv(65536):
        connection.sendall(data)
    connection.sendall(b"bye")
