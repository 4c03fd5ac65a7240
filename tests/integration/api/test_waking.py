"""Which use wakes a sleeping sandbox, and use that races a suspend."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from spacebox import NotRunningError
from tests.integration.api.sessions.helpers import serve, visit
from tests.integration.api.test_lifetimes import actions, reaches, stages
from tests.support.home import EVENTS, detail, events, eventually

in_memory = pytest.mark.in_memory


def idle_out(box):
    """Its timeout is long again afterwards, so it stays awake once it is woken."""
    box.set_timeout(1)
    reaches(box, "suspended")
    box.set_timeout(600)


@in_memory
def test_the_sdk_and_the_cli_wake_an_idle_sandbox_and_plain_http_does_not(server, api, fresh):
    idle_out(fresh)
    for route, body in (("commands", {"command": ["true"]}), ("files:stat", {"path": "/"})):
        refusal = api.post(f"/v1/sandboxes/{fresh.id}/{route}", json=body)
        assert (refusal.status_code, detail(refusal, "state")) == (409, "suspended")
    assert fresh.files.write("/tmp/a", iter([b"sent once"])) == 9
    idle_out(fresh)
    assert server.cli("exec", fresh.id, "cat", "/tmp/a").stdout == b"sent once"


@in_memory
def test_use_wakes_it_after_its_lifetime(server):
    box = server.create(max_lifetime=1, auto_lifecycle={})
    reaches(box, "suspended")
    assert box.files.stat("/").file_type == "directory"


@in_memory
def test_use_wakes_what_down_suspended_unless_a_user_had_paused_it(make_home):
    home = make_home().start()
    running, paused = home.create(), home.create()
    paused.pause()
    home.cli("down")
    home.process.wait()
    home.start()
    assert running.run("echo back").stdout == "back\n"
    with pytest.raises(NotRunningError, match="suspended; wake it"):
        paused.run("true")


@in_memory
@pytest.mark.parametrize("verb", ["pause", "suspend", "stop"])
def test_after_a_users_own_request_the_error_says_how_to_wake_it(fresh, verb):
    getattr(fresh, verb)()
    for use in (lambda: fresh.run("true"), lambda: fresh.files.stat("/")):
        with pytest.raises(NotRunningError, match=f"`spacebox wake {fresh.id}`"):
            use()
    fresh.wake()
    assert fresh.run("true").exit_code == 0


@in_memory
def test_a_users_request_holds_before_and_after_the_idle_timer(server):
    before, after = server.create(), server.create()
    before.pause()
    idle_out(before)
    idle_out(after)
    after.suspend()
    for box in (before, after):
        with pytest.raises(NotRunningError):
            box.run("true")


@in_memory
def test_a_wake_policy_that_was_chosen_holds(server):
    box = server.create(auto_lifecycle=stages("suspend", wake=[]))
    reaches(box, "suspended")
    with pytest.raises(NotRunningError, match="spacebox wake"):
        box.run("true")


@in_memory
def test_a_command_that_starts_just_as_a_suspend_is_asked_for_still_ends(server):
    box = server.create(idle_timeout=600)

    def races():
        """False if this machine was too slow to ask for the suspend within the second."""
        began, started = time.time(), threading.Event()
        run = pool.submit(box.run, "echo a; sleep 2; echo b", on_stdout=lambda _: started.set())
        assert started.wait(30)
        box.suspend()
        [(asked,)] = server.query(
            "SELECT max(created_at) FROM operations WHERE sandbox_id = ? AND action = 'suspend'",
            box.id,
        )
        if late := asked > began + 1:
            box.wake()
        assert run.result(30).stdout == "a\nb\n"
        return not late

    with ThreadPoolExecutor() as pool:
        try:
            eventually(races)
        finally:
            box.delete()


@in_memory
def test_a_reader_of_a_background_command_does_not_undo_the_suspend_that_follows(server, api):
    box = server.create(idle_timeout=600)
    body = {"command": ["sh", "-c", "echo a; sleep 600"]}
    route = f"/v1/sandboxes/{box.id}/commands"
    with api.stream("POST", route, json=body, headers=EVENTS | {"prefer": "deadline=2"}) as reply:
        stream = events(reply)
        next(each for each in stream if each["type"] == "stdout")
        box.suspend()
        assert next(stream)["type"] == "error"
    assert actions(server, box) == ["create", "suspend"]


@in_memory
def test_a_suspend_lets_an_upload_that_is_under_way_finish(server, fresh):
    def slowly():
        yield b"half"
        eventually(lambda: fresh.refresh().expires_at > before)  # It has reached the guest.
        suspends.append(pool.submit(fresh.suspend))
        eventually(lambda: fresh.refresh().state != "running")
        yield b" and half"

    before, suspends = fresh.refresh().expires_at, []
    with ThreadPoolExecutor() as pool:
        assert fresh.files.write("/tmp/a", slowly()) == 13
        suspends[0].result()
    assert actions(server, fresh) == ["create", "suspend"]


def test_terminals_watches_and_ports_wake_it(server, fresh):
    serve(fresh, 8000)
    capped = {"kind": "guest_activity", "max_guest_idle_extension": "1s"}
    policy = stages("suspend", guest_activity=capped)
    policy.pop("wake")

    def put_to_sleep():
        with server.http() as api:
            for each in (policy, {}):
                change = {"auto_lifecycle": {"mode": "set", "policy": each}}
                api.patch(f"/v1/sandboxes/{fresh.id}", json=change).raise_for_status()
                reaches(fresh, "suspended")

    put_to_sleep()
    assert "typed" in fresh.terminal("echo typed").wait().stdout
    put_to_sleep()
    with fresh.files.watch("/tmp"):
        assert fresh.refresh().state == "running"
    put_to_sleep()
    assert visit(server, fresh.ports.open(8000, public=True).preview_url + "echo").is_success
    with server.spawn("port", fresh.id, "0:8000") as forward:
        try:
            url = f"http://{forward.stdout.readline().split()[0].decode()}/echo"
            assert httpx.get(url, trust_env=False, timeout=60).is_success
            put_to_sleep()
            assert httpx.get(url, trust_env=False, timeout=60).is_success
        finally:
            forward.terminate()


def test_use_that_races_a_suspend_waits_and_wakes(server, api):
    box = server.create(idle_timeout=600)
    serve(box, 8000)
    url = box.ports.open(8000, public=True).preview_url + "echo"
    box.files.write("/tmp/a", "x")
    stat = f"/v1/sandboxes/{box.id}/files:stat"
    # None of these is sent twice, except the command.
    uses = [
        lambda: box.run("sleep 0.1; echo x").stdout == "x\n",
        lambda: box.files.write("/tmp/b", iter([b"x"])) == 1,
        lambda: api.post(stat, json={"path": "/"}).is_success,
        lambda: visit(server, url).is_success,
    ]
    with ThreadPoolExecutor(13) as pool:
        for _ in range(3):
            suspend = pool.submit(box.suspend)
            calls = [pool.submit(use) for use in uses * 3]
            try:
                assert all(call.result(60) for call in calls)
                suspend.result()
            finally:
                box.wake()
