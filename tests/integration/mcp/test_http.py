import signal

import httpx
import pytest

from spacebox import InvalidRequestError, Sandbox
from spacebox.mcp.http_transport import Endpoint
from tests.integration.mcp.helpers import last_word, made_by_mcp, over_http, spawned

TOKEN = "a-token-for-these-tests"


def test_clients_share_one_sandbox_which_goes_with_the_server(server):
    with spawned(server, "--template", "seed", "--http", "127.0.0.1:0") as process:
        url, token = last_word(process), last_word(process)
        with over_http(url, token) as model:
            model.ok("write_file", path="note", content="shared")
            model.ok("snapshot", name="good")
        with over_http(url, token, mode="legacy") as model:
            assert model.sh("cat note") == "shared"
        assert len(made_by_mcp(server)) == 1
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("", "")
    assert made_by_mcp(server) == []
    assert Sandbox.list_snapshots(url=server.url, token=server.token) == []


def test_a_request_needs_the_token_and_a_known_host_and_origin(server):
    flags = ["--http", "127.0.0.1:0", "--http-name", "mcp.example.com"]
    with spawned(server, *flags, SPACE_MCP_TOKEN=TOKEN) as process:
        url = last_word(process)

        def status(method="POST", **headers):
            client = {"name": "test", "version": "1"}
            hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
            body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
            headers["accept"] = "application/json, text/event-stream"
            sent = httpx.request(method, url, json=body, headers=headers, trust_env=False)
            return sent.status_code

        assert [status(method) for method in ("POST", "GET", "DELETE")] == [401] * 3
        for wrong in ("Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}"):
            assert status(authorization=wrong) == 401
        right = f"Bearer {TOKEN}"
        assert status(authorization=right) == 200
        assert status(authorization=right, host="mcp.example.com") == 200
        assert status(authorization=right, host="rebound.example.com") == 421
        assert status(authorization=right, origin="http://rebound.example.com") == 403
        process.terminate()
        assert TOKEN not in process.stderr.read()


@pytest.mark.parametrize(
    ("address", "names", "token", "complaint"),
    [
        ("::1", [], "", "HOST:PORT"),
        (":8765", [], "", "HOST:PORT"),
        ("127.0.0.1:65536", [], "", "HOST:PORT"),
        ("127.0.0.1:0", ["https://example.com"], "", "no scheme"),
        ("127.0.0.1:0", [], "short", "SPACE_MCP_TOKEN"),
    ],
)
def test_a_bad_address_or_a_weak_token_is_refused(monkeypatch, address, names, token, complaint):
    monkeypatch.setenv("SPACE_MCP_TOKEN", token)
    with pytest.raises(InvalidRequestError, match=complaint):
        Endpoint(address, names)
