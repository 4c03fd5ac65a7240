"""Proxies that record what they are asked for."""

import socket

from spacebox.verify.lab.messages import answering, chunk, read_fields, response
from spacebox.verify.lab.serving import background, serve

__all__ = ["Proxy", "Socks", "answering", "chunk", "response"]


class Proxy:
    """A company's proxy, which wants a login, and tunnels to anything but port 80."""

    def __init__(self, address, zone):
        self._zone = zone
        self.lines = []
        serve(address, 3128, self._accept)

    def _accept(self, client):
        with client.makefile("rb", buffering=0) as file:
            method, target, _ = file.readline().decode().split()
            login = dict(read_fields(file)).get("Proxy-Authorization")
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
