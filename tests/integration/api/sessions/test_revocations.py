"""A session's revocation and a port's closing end their streams, however the news travels."""

import asyncio
import time
from unittest.mock import AsyncMock

import httpx
import pytest

from spacebox import Sandbox, UnauthorizedError
from spacebox.control.operations.notifier import Notifier
from spacebox.control.sandboxes.activity import Activity
from spacebox.control.sessions import Sessions
from spacebox.model.errors import SessionEndedError
from spacebox.model.operations import IdempotencyKey
from spacebox.model.sandbox.commands import Command
from spacebox.store.connect import open_database
from spacebox.store.queries import accounts, sandboxes
from spacebox.util.vault import Vault
from tests.integration.api.sessions.helpers import Conversation, serve, session, socket_for
from tests.integration.api.sessions.holder import REVOCATION_SECONDS
from tests.support.cluster.simulated import new_sandbox
from tests.support.home import detail, eventually


@pytest.mark.parametrize("way", ["by_id", "by_token", "replay"])
def test_a_revocation_just_after_the_session_is_read_is_not_missed(tmp_path, monkeypatch, way):
    async def scene(database):
        await database.write(accounts.add_key, "ours", "key", "hash")
        owner = await database.read(accounts.organization_id, "ours")
        await database.write(sandboxes.insert, sandbox := new_sandbox(owner))
        sessions = Sessions(
            database=database,
            node=None,
            vault=Vault(bytes(32)),
            notifier=Notifier(),
            activity=Activity(),
            access=AsyncMock(),
        )
        creating = owner, sandbox.id, "process", Command(["true"]), IdempotencyKey("key", "same")
        made, token = await sessions.create(*creating)
        run = database._run

        async def run_and_then_revoke(mode, work):
            result = await run(mode, work)
            monkeypatch.undo()
            await sessions.revoke(made)
            return result

        monkeypatch.setattr(database, "_run", run_and_then_revoke)
        if way == "by_id":
            handle = await sessions.by_id(owner, sandbox.id, made.session.id)
        elif way == "by_token":
            handle = await sessions.by_token(made.session.id, token.secret)
        else:
            handle, _ = await sessions.create(*creating)
        sessions.check_attachable(handle.session)
        await handle.unless_revoked(asyncio.sleep(5))

    with open_database(tmp_path / "db") as database, pytest.raises(SessionEndedError):
        asyncio.run(scene(database))


def test_streams_end_even_if_the_replica_that_stored_the_change_died_unheard(server, api, fresh):
    serve(fresh, 8000)
    link = httpx.URL(fresh.ports.open(8000).preview_url)
    forever = f"{server.url}/forever?{link.query.decode()}"
    with (
        socket_for(server, made := session(api, fresh, "terminal", command=["cat"])) as socket,
        httpx.stream("GET", forever, headers={"host": link.host}, trust_env=False) as preview,
    ):
        (terminal := Conversation(socket)).until("process_started")
        server.query("UPDATE sessions SET revoked = true WHERE id = ?", made["id"])
        server.query("UPDATE exposures SET open = false WHERE sandbox_id = ?", fresh.id)
        changed_at = time.monotonic()
        assert terminal.until("closed")["reason"] == "revoked"
        with pytest.raises(httpx.RemoteProtocolError):
            preview.raise_for_status().read()
        assert time.monotonic() - changed_at < REVOCATION_SECONDS


@pytest.mark.in_memory
def test_the_sdk_says_why_its_stream_ended_and_the_command_runs_on(server, api, fresh):
    key = api.post("/admin/api/v1/keys", json={}).json()
    theirs = Sandbox.connect(fresh.id, url=server.url, token=key["secret"])
    output = iter(process := theirs.start("echo ready; sleep 600"))
    assert next(output).text == "ready\n"
    api.delete(f"/admin/api/v1/keys/{key['id']}").raise_for_status()
    with pytest.raises(UnauthorizedError, match="revoked"):
        next(output)
    assert api.get(f"/v1/sandboxes/{fresh.id}/sessions/{process.id}").json()["state"] == "open"


@pytest.mark.in_memory
def test_a_revoked_process_takes_no_input_or_signal_but_can_be_killed(api, fresh):
    made = session(api, fresh, "process", command=["sleep", "600"], stdin=True, start=True)
    fresh.revoke_session(made["id"])
    path = f"/v1/sandboxes/{fresh.id}/processes/{made['id']}"
    for refused in (
        api.post(f"{path}/stdin", content=b"text"),
        api.post(f"{path}:resize", json={"cols": 10, "rows": 10}),
        api.post(f"{path}:signal", json={"signal": 15}),
    ):
        assert detail(refused, "reason") == "session_ended"
    assert "state" not in api.get(path).json()
    api.post(f"{path}:signal", json={"signal": 9}).raise_for_status()
    eventually(lambda: api.get(path).json().get("state") == "exited")
