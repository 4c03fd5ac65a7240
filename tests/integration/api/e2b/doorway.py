"""A way from the outer network namespace to a port in another.

E2B's SDK dials from threads of its own, which stay in the namespace where it was first used.
"""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


def _write_all(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def doorway(namespace, port):
    """Yields the URL that leads there."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with namespace.entered():
                inside = socket.create_connection(("127.0.0.1", port))
            with inside:
                threading.Thread(
                    target=_write_all, args=(self.request, inside), daemon=True
                ).start()
                _write_all(inside, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()
