"""What a key obtained ends with the key, and with no other."""

import time

import httpx
import pytest
from e2b import AuthenticationException, Sandbox

from spacebox.model.accounts import KEY_PREFIX
from tests.integration.api.sessions.helpers import serve
from tests.integration.api.sessions.holder import REVOCATION_SECONDS, Holder


def test_revoking_a_key_ends_its_tokens_passes_and_streams(server, fresh):
    serve(fresh, 8000)
    with Holder(server, fresh, 8000) as revoked, Holder(server, fresh, 8000) as kept:
        assert all(revoked.accepted().values())
        revoked.open_terminal()
        revoked.open_streams()
        terminal = kept.open_terminal()

        server.cli("keys", "revoke", revoked.key_id)  # It tells the server nothing.
        revoked.check_streams_end(time.monotonic())
        assert not any(revoked.accepted().values()), revoked.accepted()

        assert all(kept.accepted().values())
        terminal.type("still here\n")
        terminal.expect("still here")


def test_the_sdk_loses_a_native_sandbox_with_its_key(api, box):
    key = api.post("/admin/api/v1/keys", json={}).json()
    sandbox = Sandbox.connect(box.id, api_key=key["secret"].replace(KEY_PREFIX, "e2b_"))
    signed = sandbox.download_url("/etc/passwd")
    assert httpx.get(signed).status_code == 200
    command = sandbox.commands.run("cat", user="root", background=True, stdin=True, timeout=20)

    api.delete(f"/admin/api/v1/keys/{key['id']}").raise_for_status()
    revoked_at = time.monotonic()
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("id", user="root")
    assert httpx.get(signed).status_code == 401
    with pytest.raises(Exception):  # noqa: B017, PT011 - The SDK passes on its transport's error.
        command.wait()
    assert time.monotonic() - revoked_at < REVOCATION_SECONDS

    # The command ran on, and another key reaches it.
    assert Sandbox.connect(box.id).commands.kill(command.pid)


def test_a_key_can_revoke_itself(server, api):
    key = api.post("/admin/api/v1/keys", json={"admin": True}).json()
    with server.http(key["secret"]) as own:
        assert own.delete(f"/admin/api/v1/keys/{key['id']}").is_success
        assert own.get("/v1/sandboxes").status_code == 401
