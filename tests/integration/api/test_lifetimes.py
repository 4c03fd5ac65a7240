"""Idle policies, lifetimes and periodic snapshots. They are about time, so they are short here."""

import pytest

from spacebox import FailedPreconditionError, NotFoundError, NotRunningError
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.lifetime import Clocks, IdlePolicy, IdleStage, Lifetime, schedule
from tests.support.home import WAIT, detail, eventually
from tests.support.lab.world import ALLOWED

ACCESS = {"access_idle": {"kind": "inactivity", "activity_source": "access"}}


def stages(*actions, wake=(), **more):
    timed = [
        {"condition_set": "access_idle", "at": f"{n}s", "action": a}
        for n, a in enumerate(actions, 1)
    ]
    return {"wake": {"on": list(wake)}, "condition_sets": ACCESS | more, "stages": timed}


def reaches(box, state):
    eventually(lambda: box.refresh().state == state)


def actions(server, box):
    return [
        row[0]
        for row in server.query(
            "SELECT action FROM operations WHERE sandbox_id = ? ORDER BY position", box.id
        )
    ]


def test_by_default_it_is_suspended_after_six_hours_and_never_deleted(api, fresh):
    body = api.get(f"/v1/sandboxes/{fresh.id}").json()
    assert (body["idle_timeout"], body["idle_action"]) == ("21600s", "suspend")
    assert (body["max_lifetime"], body["suspended_expiry"]) == ("86400s", None)
    before = fresh.info.expires_at
    fresh.files.stat("/")
    assert fresh.refresh().expires_at > before
    fresh.set_timeout(1)
    reaches(fresh, "suspended")
    assert (fresh.info.expires_at, fresh.info.deletes_at) == (None, None)


def test_an_idle_sandbox_is_suspended_and_any_use_wakes_it(server):
    box = server.create(idle_timeout=1)
    box.files.write("/dev/shm/memory", "kept")
    for use in (box.files.read_text, lambda path: box.run(["cat", path]).stdout):
        reaches(box, "suspended")
        assert use("/dev/shm/memory") == "kept"
    box.set_timeout(600)


def test_a_running_command_is_activity(server):
    box = server.create(idle_timeout=2, idle_action="delete")
    assert box.start("sleep 5; echo survived").wait().stdout == "survived\n"
    eventually(lambda: box.id not in [each.id for each in server.sandboxes()])


def test_traffic_is_activity(lab, lab_server):
    box = lab_server.create(allow=ALLOWED, idle_timeout=2)
    request = f"echo 'GET / HTTP/1.0\r\n\r' > /dev/tcp/{ALLOWED}/80"
    box.run(["bash", "-c", f"for n in $(seq 25); do {request}; sleep 0.2; done &"])
    reaches(box, "suspended")
    assert len(lab.a.connections) == 25


@pytest.mark.in_memory
def test_stages_follow_one_another_and_only_a_command_wakes(server):
    box = server.create(auto_lifecycle=stages("pause", "suspend", wake=["command"]))
    reaches(box, "suspended")
    assert actions(server, box) == ["create", "pause", "suspend"]
    with pytest.raises(NotRunningError):
        box.files.stat("/")
    assert box.run("echo woken").stdout == "woken\n"
    with pytest.raises(FailedPreconditionError, match="not a single timeout"):
        box.set_timeout(60)


def test_the_lifetime_holds_however_busy_and_then_the_expiry(server):
    box = server.create(max_lifetime=2, suspended_expiry=1)
    with pytest.raises(NotFoundError):
        box.run("while :; do :; done")
    assert actions(server, box) == ["create", "suspend", "delete"]


def test_the_guests_own_activity_can_be_capped():
    policy = IdlePolicy((IdleStage("command_idle", 10, Action.PAUSE),), guest_extension=5)
    clocks = Clocks(accessed=900, commanded=100, guest_active=900, woke=0, slept=0, snapshotted=0)
    assert schedule(Lifetime(policy), clocks, State.RUNNING) == [(115, Action.PAUSE)]


@pytest.mark.in_memory
def test_the_policy_can_be_turned_off_and_back(api, fresh):
    def patched(**change):
        reply = api.patch(
            f"/v1/sandboxes/{fresh.id}", json={"auto_lifecycle": change}, headers=WAIT
        )
        return reply.json()["sandbox"]["expires_at"]

    assert patched(mode="set", policy={}) is None
    assert patched(mode="inherit_template_default")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"idle_action": "delete"}, "idle_action"),
        ({"idle_timeout": "5s", "auto_lifecycle": {}}, "auto_lifecycle"),
        ({"auto_lifecycle": stages("stop", "pause")}, "auto_lifecycle"),
        ({"auto_lifecycle": stages("pause") | {"condition_sets": {}}}, "auto_lifecycle"),
        ({"snapshot_id": "nonsense"}, "snapshot_id"),
    ],
)
def test_a_bad_lifetime_is_refused(api, body, field):
    response = api.post("/v1/sandboxes", json=body)
    assert (response.status_code, detail(response, "field")) == (400, field)


@pytest.mark.in_memory
def test_periodic_snapshots_keep_the_newest_and_go_with_their_sandbox(server, fresh):
    kept = fresh.checkpoint("by hand")
    fresh.enable_snapshots(interval=1, keep=2)
    eventually(lambda: actions(server, fresh).count("checkpoint") >= 5)
    fresh.disable_snapshots()
    assert [each.retention_tier for each in fresh.snapshots()] == ["periodic", "periodic", None]
    fresh.delete()
    assert [path.name for path in server.paths.snapshots.iterdir()] == [kept.id]
