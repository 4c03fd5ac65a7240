"""A call that is cancelled before it has learnt its command's id."""

import asyncio
import re
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from spacebox import AsyncSandbox
from tests.integration.mcp.helpers import over_stdio
from tests.support.home import detail, eventually

pytestmark = pytest.mark.in_memory

STARTS_A_COMMAND = re.compile(rb"POST \S+/(commands|terminal-sessions) ")
RUN = "import sys, spacebox; spacebox.Sandbox.connect(sys.argv[1]).run('sleep 999')"


class HoldingProxy:
    """Holds back the request that starts a command, or its reply, until `release` is called."""

    def __init__(self, port, holds):
        self.held, self._released, self._answered = (threading.Event() for _ in range(3))
        self._port, self._holds = port, holds
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def release(self):
        """Returns once the server has answered the request."""
        self._released.set()
        assert self._answered.wait(30)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                upstream = socket.create_connection(("127.0.0.1", self._port))
                starting = threading.Event()
                for pump in (self._requests, self._replies):
                    args = client, upstream, starting
                    threading.Thread(target=pump, args=args, daemon=True).start()

    def _requests(self, client, upstream, starting):
        with suppress(OSError):
            while data := client.recv(65536):
                if STARTS_A_COMMAND.match(data):
                    starting.set()
                    while not data.endswith(b"}"):
                        data += client.recv(65536)
                    self._hold("request")
                upstream.sendall(data)
            if not starting.is_set():
                upstream.shutdown(socket.SHUT_RDWR)

    def _replies(self, client, upstream, starting):
        with client, upstream, suppress(OSError):
            while data := upstream.recv(65536):
                if starting.is_set():
                    self._answered.set()
                    self._hold("reply")
                client.sendall(data)

    def _hold(self, what):
        if what == self._holds:
            self.held.set()
            self._released.wait()


@pytest.fixture(params=["request", "reply"])
def proxy(request, server):
    proxy = HoldingProxy(int(server.url.rpartition(":")[2]), request.param)
    yield proxy
    proxy.listener.shutdown(socket.SHUT_RDWR)
    proxy.listener.close()


def check_nothing_runs(proxy, box):
    proxy.release()
    eventually(lambda: not box.processes(), 10)


@pytest.mark.parametrize(
    ("method", "options"), [("run", {}), ("run", {"stdin": "x"}), ("start", {}), ("terminal", {})]
)
def test_an_async_call_that_is_cancelled_leaves_no_command(server, fresh, proxy, method, options):
    async def main():
        box = await AsyncSandbox.connect(fresh.id, url=proxy.url, token=server.token)
        call = asyncio.create_task(getattr(box, method)("sleep 999", **options))
        assert await asyncio.to_thread(proxy.held.wait, 30)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    asyncio.run(main())
    check_nothing_runs(proxy, fresh)


@pytest.mark.parametrize(("client", "number"), [("sdk", signal.SIGINT), ("cli", signal.SIGTERM)])
def test_a_program_that_is_interrupted_leaves_no_command(server, fresh, proxy, client, number):
    env = server.env | {"SPACE_API_URL": proxy.url, "SPACE_API_TOKEN": server.token}
    if client == "sdk":
        program = server.spawn(fresh.id, program=[sys.executable, "-c", RUN], env=env)
    else:
        program = server.spawn("exec", fresh.id, "sleep", "999", env=env)
    with program:
        assert proxy.held.wait(60)
        program.send_signal(number)
    check_nothing_runs(proxy, fresh)


def test_a_kill_before_the_start_keeps_a_command_from_running(api, fresh):
    path = f"/v1/sandboxes/{fresh.id}"
    made = api.post(f"{path}/commands", json={"command": ["touch", "ran"]}).json()
    process = f"{path}/processes/{made['process_id']}"
    assert api.post(f"{process}:kill").status_code == 200
    assert api.get(f"{process}/events").is_client_error
    assert fresh.run("ls").stdout == ""


def test_a_cancel_needs_a_key(api, box):
    reply = api.post(f"/v1/sandboxes/{box.id}/commands:cancel")
    assert (reply.status_code, detail(reply, "field")) == (400, "Idempotency-Key")


def test_a_cancelled_mcp_call_leaves_no_command(server, fresh, proxy):
    through = SimpleNamespace(env=server.env, url=proxy.url, token=server.token)
    with over_stdio(through, "--sandbox", fresh.id) as model:
        call = model.begin("run_command", command="sleep 999", timeout=999)
        assert proxy.held.wait(60)
        call.cancel()
    check_nothing_runs(proxy, fresh)
