"""How a command ends, through E2B's own Python SDK."""

from e2b import Sandbox

from spacebox.api.e2b.envd import connect


def test_output_that_passes_through_a_descendant_arrives(sandbox):
    result = sandbox.commands.run("exec > >(tee /tmp/e2b-tee.log) 2>&1; echo failed")
    assert result.stdout == "failed\n"


def test_a_stream_ends_at_its_timeout_while_its_sandbox_sleeps(server, fresh):
    sandbox = Sandbox.connect(fresh.id)
    headers = sandbox.connection_config.sandbox_headers | {
        "content-type": connect.STREAM,
        "connect-timeout-ms": "1500",
    }
    start = connect.frame({"process": {"cmd": "sleep", "args": ["999"]}})
    with (
        server.http() as http,
        http.stream(
            "POST", f"{sandbox.envd_api_url}/process.Process/Start", headers=headers, content=start
        ) as reply,
    ):
        pieces = reply.iter_bytes()
        assert b"pid" in next(pieces)
        fresh.pause()
        assert b"deadline_exceeded" in b"".join(pieces)
