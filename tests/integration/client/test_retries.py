"""The SDK behind a network that cuts connections."""

import asyncio
import socket
import threading
from contextlib import suppress
from functools import partial

import pytest

from spacebox import AsyncSandbox, Sandbox, UnavailableError
from spacebox.client.transport import api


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


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
def test_a_call_to_a_server_that_stays_silent_ends(kind, monkeypatch):
    monkeypatch.setattr(api, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(api, "_FIRST_CONTACT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=r"no answer from .* for 0\.1 s"):
            asyncio.run(kind.list(url=url, token="key"))


def test_input_that_lies_unread_is_no_timeout(box, monkeypatch):
    """The command starts to read only once a write has timed out for good."""
    process = box.start("until [ -e reading ]; do sleep 0.05; done; rm reading; wc -c", stdin=True)
    call = api.Api.call

    async def impatient(self, method, path, **options):
        try:
            with monkeypatch.context() as patch:
                patch.setattr(api, "RETRY_SECONDS", 0)
                patch.setattr(api, "SILENCE_SECONDS", 0.5 if path.endswith("/stdin") else 90)
                return await call(self, method, path, **options)
        except UnavailableError:
            monkeypatch.undo()
            box.files.write("reading", "")
            raise

    monkeypatch.setattr(api.Api, "call", impatient)
    process.write(bytes(8 << 20))
    process.close_stdin()
    assert process.wait().stdout == f"{8 << 20}\n"
