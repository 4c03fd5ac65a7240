"""Serves sockets on daemon threads, for as long as the process lives."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress


def background(job: Callable[..., object], *args: object) -> None:
    def run() -> None:
        with suppress(OSError, ValueError):
            job(*args)

    threading.Thread(target=run, daemon=True).start()


def serve(address: str, port: int, handle: Callable[[socket.socket], None]) -> None:
    listener = socket.create_server((address, port), family=_family(address), backlog=1024)

    def serve_connection(connection: socket.socket) -> None:
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handle(connection)

    def accept() -> None:
        while True:
            background(serve_connection, listener.accept()[0])

    background(accept)


def serve_datagrams(address: str, port: int, answer: Callable[[bytes], bytes]) -> None:
    endpoint = socket.socket(_family(address), socket.SOCK_DGRAM)
    endpoint.bind((address, port))

    def receive() -> None:
        while True:
            packet, sender = endpoint.recvfrom(65535)
            endpoint.sendto(answer(packet), sender)

    background(receive)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
