"""The SDK behind a network that cuts connections."""

import socket
import threading
from contextlib import suppress
from functools import partial

import pytest

from spacebox import Sandbox, UnavailableError
from spacebox.client import api


class CuttingProxy:
    """Passes requests on, and cuts a connection once `budgets.pop()` bytes of reply have passed."""

    def __init__(self, port):
        self.budgets = []
        self._port = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                upstream = socket.create_connection(("127.0.0.1", self._port))
                for args in ((client, upstream, False), (upstream, client, True)):
                    threading.Thread(target=self._pump, args=args, daemon=True).start()

    def _pump(self, source, sink, cutting):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if cutting and self.budgets:
                    if len(data) >= self.budgets[-1]:
                        sink.sendall(data[: self.budgets.pop()])
                        break
                    self.budgets[-1] -= len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(server):
    proxy = CuttingProxy(int(server.url.rpartition(":")[2]))
    yield proxy
    proxy.listener.shutdown(socket.SHUT_RDWR)
    proxy.listener.close()


def test_lost_replies_make_no_duplicates(server, proxy):
    def losing_two_replies(call):
        proxy.budgets = [0, 0]
        result = call()
        assert not proxy.budgets
        return result

    box = losing_two_replies(lambda: Sandbox.create(name="one", url=proxy.url, token=server.token))
    assert [info.id for info in server.sandboxes() if info.name == "one"] == [box.id]
    losing_two_replies(lambda: box.run("echo ran >> log"))
    losing_two_replies(lambda: box.files.write("log", "appended\n", append=True))
    process = box.start("cat >> log", stdin=True)
    losing_two_replies(lambda: process.write("typed\n"))
    process.close_stdin()
    process.wait()
    assert box.files.read_text("log") == "ran\nappended\ntyped\n"


def test_a_stream_cut_again_and_again_loses_and_repeats_nothing(server, box, proxy):
    through = Sandbox.connect(box.id, url=proxy.url, token=server.token)
    proxy.budgets = [100_003 + 7919 * n for n in range(8)]
    assert through.run("seq 300000").stdout == "".join(f"{n}\n" for n in range(1, 300_001))
    assert not proxy.budgets


def test_a_new_handle_waits_out_a_server_that_this_program_has_reached(
    server, box, proxy, monkeypatch
):
    monkeypatch.setattr(api, "_FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(api, "_answered", set())
    connect = partial(Sandbox.connect, box.id, url=proxy.url, token=server.token)
    proxy.budgets = [0] * 3
    with pytest.raises(UnavailableError):
        connect()
    proxy.budgets = []
    connect()
    proxy.budgets = [0] * 3
    assert connect().id == box.id
