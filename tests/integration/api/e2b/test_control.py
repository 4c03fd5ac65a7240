"""A sandbox's life, its ports, and who may touch it, through E2B's own Python SDK."""

import os
import re
import signal
from datetime import datetime
from types import SimpleNamespace

import httpx
import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from spacebox import NotRunningError
from spacebox.api.e2b import app, errors
from tests.integration.api.sessions.helpers import serve, visit
from tests.support.home import eventually


def test_create_list_pause_connect_and_kill(create, server):
    labels = {"team": "a&b=c %41"}
    first, second = create(metadata=labels, envs={"A": "1"}), create(metadata=labels, timeout=77)
    info = second.get_info()
    assert (info.end_at - info.started_at).total_seconds() == 77
    assert server.connect(first.sandbox_id).run("echo $A").stdout == "1\n"

    assert first.pause()
    assert (first.pause(), first.is_running()) == (False, False)
    pages = Sandbox.list(query=SandboxQuery(metadata=labels), limit=1)
    listed = [(each.sandbox_id, each.state) for _ in range(2) for each in pages.next_items()]
    assert listed == [
        (second.sandbox_id, SandboxState.RUNNING),
        (first.sandbox_id, SandboxState.PAUSED),
    ]
    assert not pages.has_next
    assert first.connect().commands.run("echo $A").stdout == "1\n"
    second.connect(timeout=5)
    assert second.get_info().end_at == info.end_at
    [metric] = second.get_metrics()
    assert 0 < metric.mem_used < metric.mem_total < 512 * 2**20

    sleeper = first.commands.run("sleep 100", background=True)
    assert (first.kill(), first.kill()) == (True, False)
    with pytest.raises(TimeoutException, match="killed"):
        sleeper.wait()
    with pytest.raises(SandboxNotFoundException):
        first.get_info()
    second.set_timeout(0)
    eventually(lambda: not second.is_running())


def test_a_timeout_pauses_and_traffic_resumes(create, server):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve(server.connect(sandbox.sandbox_id), 8000)
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state is SandboxState.PAUSED)
    assert visit(server, f"http://{sandbox.get_host(8000)}/echo").status_code == 200
    info = sandbox.get_info()
    assert (info.end_at - info.started_at).total_seconds() == 300
    assert visit(server, f"http://{sandbox.get_host(49999)}/").status_code == 404


def test_a_crashed_sandbox_is_deleted_at_its_timeout_or_else_listed(create, server):
    doomed, kept = create(), create(lifecycle={"on_timeout": "pause"})
    kept.commands.run("echo kept > file; sync")
    doomed.set_timeout(3)
    boxes = [server.connect(each.sandbox_id) for each in (doomed, kept)]
    for box in boxes:
        os.kill(server.jail(box.id).program.pid, signal.SIGKILL)
    eventually(lambda: boxes[0].refresh().state == "failed")
    eventually(lambda: boxes[0].id not in [each.id for each in server.sandboxes()])

    paused = Sandbox.list(query=SandboxQuery(state=[SandboxState.PAUSED])).next_items()
    assert [each.sandbox_id for each in paused] == [kept.sandbox_id]
    with pytest.raises(SandboxNotFoundException):
        kept.connect()
    assert kept.connect(on_resume="reboot").files.read("file") == "kept\n"


@pytest.mark.in_memory
def test_a_pause_is_kept_for_ever_and_only_our_own_clients_wake_it(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": server.token}) as api:
        body = {"templateID": "seed", "allow_internet_access": False}
        made = api.post("/sandboxes", json=body).json()
        path, box = f"/sandboxes/{made['sandboxID']}", server.connect(made["sandboxID"])
        api.post(f"{path}/connect", json={"autoPause": True}).raise_for_status()
        api.post(f"{path}/timeout", json={"timeout": 0}).raise_for_status()
        eventually(lambda: box.refresh().state == "suspended")
        shown = api.get(path).json()
        assert (shown["pausedRetentionSeconds"], shown["expiresAt"]) == (None, None)
        guest = {"e2b-sandbox-id": made["sandboxID"], "x-access-token": made["envdAccessToken"]}
        assert api.get("/files?path=/tmp", headers=guest).status_code == 502
        assert box.run("true").exit_code == 0

        api.post(f"{path}/timeout", json={"timeout": 0}).raise_for_status()
        eventually(lambda: box.refresh().state == "suspended")
        assert api.post(f"{path}/pause").status_code == 409
        with pytest.raises(NotRunningError):
            box.run("true")
        api.put(f"{path}/paused-retention", json={"pausedRetentionSeconds": 600})
        assert datetime.fromisoformat(api.get(path).json()["expiresAt"]) == box.refresh().expires_at


def test_a_private_port_needs_the_traffic_token_and_the_guest_never_sees_it(create, server):
    network = {"allow_public_traffic": False, "mask_request_host": "example.com:${PORT}"}
    sandbox = create(network=network)
    serve(server.connect(sandbox.sandbox_id), 8000)
    url = f"http://{sandbox.get_host(8000)}/echo"
    assert visit(server, url).status_code == 403
    response = visit(
        server, url, headers={"e2b-traffic-access-token": sandbox.traffic_access_token}
    )
    assert response.json()["headers"]["host"] == "example.com:8000"
    assert sandbox.traffic_access_token not in response.text


def test_forks_and_snapshots(create):
    sandbox = create()
    sandbox.files.write("state", "kept")
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    [child] = sandbox.fork(timeout=99)
    assert [each.pid for each in child.commands.list()] == [sleeper.pid]
    assert child.commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == child.sandbox_id
    info = child.get_info()
    assert (info.end_at - info.started_at).total_seconds() == 99

    named = sandbox.create_snapshot(name="named")
    assert Sandbox.list_snapshots(name="named").next_items() == [named]
    assert len(create("named").commands.list()) == 1
    booted = create(sandbox.create_snapshot(mode="filesystem").snapshot_id)
    assert (booted.files.read("state"), booted.commands.list()) == ("kept", [])
    assert [Sandbox.delete_snapshot(named.snapshot_id) for _ in range(2)] == [True, False]


def test_the_older_routes_answer_too(server, exported):
    with httpx.Client(base_url=server.url, headers={"x-api-key": exported["E2B_API_KEY"]}) as api:
        assert re.fullmatch("e2b_[0-9a-f]+", exported["E2B_API_KEY"])
        body = {"templateID": "seed", "secure": True, "allow_internet_access": False}
        made = api.post("/sandboxes", json=body, timeout=120).json()
        path = f"/sandboxes/{made['sandboxID']}"
        assert api.post(f"{path}/pause", timeout=120).status_code == 204
        assert made["sandboxID"] not in api.get("/sandboxes").text
        again = api.post(f"{path}/connect", json={"timeout": 60}, timeout=120)
        assert (again.status_code, again.json()) == (201, made)
        assert api.post(f"{path}/resume", json={}).status_code == 409
        bad = api.post(f"{path}/timeout", json={"timeout": "soon"})
        assert (bad.json()["code"], bad.json()["message"][:8]) == (400, "timeout:")


def test_what_is_not_offered_says_so(create, server):
    for options in (
        {"mcp": {"any": {}}},
        {"iam": {"tokens": {"a": {"audience": "example.com", "token_type": "JWT-SVID"}}}},
        {"network": {"https_ports": [8443]}},
    ):
        with pytest.raises(SandboxException, match="spacebox does not offer"):
            create(**options)
    with pytest.raises(SandboxException, match="no template missing"):
        create("missing")
    assert len(server.sandboxes()) == 1


def test_no_route_answers_without_its_own_credential(server, box, create):
    other, ours = create(), Sandbox.connect(box.id)
    rival = server.cli("keys", "create", "--org", "e2b-rival").stdout.decode().strip()
    paths = app.create_app(SimpleNamespace(keys=None)).openapi()["paths"]
    assert len(paths) > 40
    for template, methods in paths.items():
        path = re.sub(r"\{\w+\}", "1", template.replace("{named}", box.id))
        for method in methods:
            root, headers = path.split("/")[1], {"e2b-sandbox-id": box.id}
            offers = [{}, {"x-access-token": other._envd_access_token}]
            if root in errors.GUEST_ROOTS:
                offers.append({"x-api-key": server.token})
            if root != "contexts":
                offers.append({"e2b-traffic-access-token": ours.traffic_access_token})
            for offer in offers:
                response = httpx.request(
                    method, server.url + path, headers=headers | offer, json={}
                )
                assert response.status_code == 401, (method, path, offer)
            if box.id in path:
                body, key = {"timeout": 0} if "timeout" in path else {}, {"x-api-key": rival}
                response = httpx.request(method, server.url + path, headers=key, json=body)
                assert response.status_code == 404, (method, path)
