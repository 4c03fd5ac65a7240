"""Two replicas and two nodes in separate namespaces, and what goes wrong between them."""

import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from spacebox import (
    CapacityError,
    Template,
    UnavailableError,
)
from spacebox.host.checksums import folders
from tests.integration.api.sessions.helpers import serve, visit
from tests.integration.api.sessions.holder import Holder
from tests.integration.node.integrity.helpers import flip
from tests.support import oci
from tests.support.cluster.network import LEASE_SECONDS, Cluster
from tests.support.home import EVENTS, WAIT, cpu_ticks, events, eventually, output, status

_TICKS_TO_DIE = 20

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test-cluster"),
]


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with cluster.hub.entered():
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.mend()
    shared_cluster.empty()


def remembering(box):
    """A process whose memory is the only place that has a number."""
    process = box.start("n=41; while read line; do n=$((n+1)); echo $n; done", stdin=True)
    process.write("\n")
    assert next(iter(process)).text == "42\n"
    return process


def is_alive(process):
    process.write("\n")
    process.close_stdin()
    return process.wait().stdout.endswith("43\n")


def is_frozen(vm):
    return status(vm.pid)["State"].startswith("T")


def test_suspended_on_one_node_and_that_node_killed_it_wakes_on_the_other(cluster):
    first, second = cluster.replicas
    box = first.create()
    process = remembering(box)
    box.suspend()
    home, other = cluster.node_of(box)
    home.kill()

    box = second.connect(box.id)
    box.wake()
    assert (box.info.node_id, box.info.recovered_from) == (other.id, None)
    assert is_alive(process)


def test_a_lost_node_s_sandboxes_come_back_from_a_snapshot_or_say_why_not(cluster):
    api = cluster.replicas[0]
    kept = api.create()
    home, other = cluster.node_of(kept)
    api.cli("node", "drain", other.id)
    unsaved = api.create()
    api.cli("node", "resume", other.id)
    process, survivor = remembering(kept), remembering(unsaved)
    snapshot = kept.checkpoint()
    kept.files.write("later", "lost")
    vms = home.vms()
    home.kill()

    eventually(lambda: kept.refresh().node_id == other.id and kept.info.state == "running")
    assert all(map(is_frozen, vms.values()))  # Though no process of the node's is left to do it.
    assert kept.info.recovered_from == snapshot.created_at
    assert (is_alive(process), kept.run("test -e later").exit_code) == (True, 1)
    assert unsaved.refresh().state == "failed"
    assert "its node was lost" in unsaved.info.failure_message

    cluster.launch(home)
    eventually(lambda: unsaved.refresh().state == "running")
    assert is_alive(survivor)
    assert list(home.vms()) == [unsaved.id]


def test_a_node_that_is_cut_off_and_returns_never_runs_a_second_copy(cluster):
    box = cluster.replicas[0].create()
    box.checkpoint()
    box.start("while :; do :; done")  # So that any running would show.
    home, other = cluster.node_of(box)
    stale = home.vms()[box.id]
    cluster.cut_off(home)

    def runs_elsewhere():
        elsewhere = box.id in other.vms()
        assert not elsewhere or is_frozen(stale)
        return elsewhere

    eventually(runs_elsewhere)
    eventually(lambda: box.refresh().state == "running")
    box.files.write("proof", "the new copy's")
    frozen_at = cpu_ticks(stale.pid)
    cluster.reconnect(home)

    def gone():
        with suppress(FileNotFoundError, ProcessLookupError):
            assert cpu_ticks(stale.pid) <= frozen_at + _TICKS_TO_DIE
            return False
        return True

    eventually(gone)
    home.until_ready()
    assert (box.files.read_text("proof"), box.refresh().node_id) == ("the new copy's", other.id)


def test_a_replica_is_killed_mid_operation_and_mid_stream(cluster):
    first, second = cluster.replicas
    box = first.create()
    process, (home, _) = remembering(box), cluster.node_of(box)
    path = f"/v1/sandboxes/{box.id}"
    with first.http() as api:
        stream = f"{path}/sessions/{process.id}/events"
        with api.stream("GET", stream, headers=EVENTS) as response:
            last = next(each for each in events(response) if each["type"] == "stdout")["_id"]
        cluster.s3.signal(signal.SIGSTOP)  # So that the suspend is still under way.
        operation = api.post(f"{path}:suspend").json()["operation_id"]
    eventually(lambda: not home.vms())
    first.kill()
    cluster.s3.signal(signal.SIGCONT)

    with second.http() as api:
        done = api.get(f"/v1/operations/{operation}", headers=WAIT).json()
        assert (done["terminal_error"], done["result"]["state"]) == (None, "suspended")
        (box := second.connect(box.id)).wake()
        process = box.process(process.id)
        process.write("\n")
        process.close_stdin()
        with api.stream("GET", stream, headers=EVENTS | {"last-event-id": str(last)}) as response:
            assert output(events(response)) == b"43\n"


def test_postgresql_is_away_for_longer_than_a_lease_and_nothing_is_lost(cluster):
    api = cluster.replicas[0]
    box = api.create()
    box.checkpoint()
    process, (home, _) = remembering(box), cluster.node_of(box)
    cluster.postgres.stop()
    with api.http() as http:
        assert http.get("/readyz").status_code == 503
    eventually(lambda: is_frozen(home.vms()[box.id]), 3 * LEASE_SECONDS)
    cluster.postgres.start()

    assert is_alive(process)
    assert (box.refresh().node_id, box.info.recovered_from) == (home.id, None)
    assert api.create().run("echo new").stdout == "new\n"


def test_with_s3_down_a_suspend_fails_and_the_sandbox_runs_on(cluster):
    box = cluster.replicas[0].create()
    process = remembering(box)
    cluster.s3.stop()
    with pytest.raises(UnavailableError, match="could not be stored"):
        box.suspend()
    assert box.refresh().state == "running"
    cluster.s3.start()
    box.suspend()
    box.wake()
    assert is_alive(process)


def test_a_drain_moves_everything_and_an_open_stream_follows(cluster):
    api = cluster.replicas[0]
    home, other = cluster.nodes
    api.cli("node", "drain", "node2")
    running, suspended, stopped = (api.create() for _ in range(3))
    api.cli("node", "resume", "node2")
    process, sleeper = remembering(running), remembering(suspended)
    stopped.files.write("file", "kept")
    suspended.suspend()
    stopped.stop()
    with ThreadPoolExecutor() as threads:
        following = threads.submit(running.process(process.id).wait)
        api.cli("node", "drain", "node1")
        assert (home.vms(), b"draining" in api.cli("node", "ls").stdout) == ({}, True)
        eventually(lambda: running.refresh().state == "running")
        process.write("\n")
        process.close_stdin()
        assert following.result().stdout == "42\n43\n"
    for box in (suspended, stopped):
        box.wake()
    assert {box.refresh().node_id for box in (running, suspended, stopped)} == {other.id}
    assert (is_alive(sleeper), stopped.files.read_text("file")) == (True, "kept")


def test_the_last_node_is_terminated_and_its_sandbox_wakes_when_one_returns(cluster):
    api = cluster.replicas[0]
    box = api.create()
    process, (home, other) = remembering(box), cluster.node_of(box)
    api.cli("node", "drain", other.id)
    home.kill(signal.SIGTERM)
    assert (home.process.returncode, home.vms(), box.refresh().state) == (0, {}, "suspended")
    cluster.launch(home)
    eventually(lambda: box.refresh().state == "running")
    assert is_alive(process)


def test_creates_at_once_on_both_replicas_fill_the_nodes_and_no_more(cluster):
    def accept(replica):
        with replica.http() as api:
            body = {"template": "seed", "resources": {"memory_mib": 512}}
            key = {"idempotency-key": str(uuid.uuid4())}
            return api.post("/v1/sandboxes", json=body, headers=key).status_code

    with ThreadPoolExecutor(24) as threads:
        codes = list(threads.map(accept, cluster.replicas * 12))
    for node in cluster.listed():
        each = node["used_memory_mib"] / node["live_sandboxes"]
        assert node["memory_mib"] - each < node["used_memory_mib"] <= node["memory_mib"]
    assert codes.count(202) == sum(node["live_sandboxes"] for node in cluster.listed())
    assert set(codes) == {202, 503}
    with pytest.raises(CapacityError, match="no node has room"):
        cluster.replicas[0].create(wait_for_capacity=0.5)


def test_a_template_is_built_on_one_node_and_served_from_the_other(cluster, tmp_path):
    first, second = cluster.replicas
    archive = oci.oci_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()]))
    small = {"memory_mib": 192, "disk_mib": 64, "token": cluster.token}
    Template.build("small", archive=archive, url=first.url, **small)
    (builder,) = (node for node in cluster.nodes if any(node.paths.templates.glob("sha256:*")))
    first.cli("node", "drain", builder.id)
    box = second.create(template="small")
    assert box.info.node_id != builder.id
    assert box.run(["busybox", "echo", "hi"]).stdout == "hi\n"
    Template.delete("small", url=second.url, token=cluster.token)
    eventually(lambda: not any(any(n.paths.templates.glob("sha256:*")) for n in cluster.nodes))


def test_a_node_s_damaged_copies_are_fetched_again(cluster, tmp_path):
    first, _ = cluster.replicas
    archive = oci.oci_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()]))
    access = {"url": first.url, "token": cluster.token}
    Template.build("spoilt", archive=archive, memory_mib=192, disk_mib=64, **access)
    box = first.create(template="spoilt")
    box.run(["sh", "-c", "echo kept > /dev/shm/file"]).check()
    node, other = cluster.node_of(box)
    first.cli("node", "drain", other.id)
    directory = node.paths.sandboxes / box.id

    for wake, names in (
        (box.wake, ["template", "suspended/pages", "disk"]),
        (box.boot, ["suspended/manifest"]),
    ):
        box.suspend()
        for name in names:
            flip(directory / name, keep_times=True)
        wake()
        assert box.run(["cat", "/dev/shm/file"]).stdout == "kept\n"

    snapshot = box.checkpoint()
    flip(node.paths.snapshots / snapshot.id / "pages")
    box.rollback(snapshot)
    (image,) = node.paths.templates.glob("sha256:*/template")
    assert folders.faults(image.parent)
    assert first.create(template="spoilt").run(["busybox", "echo", "hi"]).stdout == "hi\n"
    assert not folders.faults(image.parent, reread=True)
    Template.delete("spoilt", **access)


def test_a_key_that_is_revoked_through_one_replica_loses_everything_on_the_other(cluster):
    first, second = cluster.replicas
    with first.http() as api:
        body = {"templateID": "seed", "allow_internet_access": False, "timeout": 600}
        long_id = api.post("/sandboxes", json=body).json()["sandboxID"]
        serve(box := second.connect(long_id), 8000)
        assert visit(second, f"http://8000-{long_id}.localhost/echo").is_success
        with Holder(second, box, 8000) as holder:
            assert all(holder.accepted().values())
            holder.open_terminal()
            holder.open_streams()
            api.delete(f"/admin/api/v1/keys/{holder.key_id}").raise_for_status()
            holder.check_streams_end(time.monotonic())
            assert not any(holder.accepted().values())
        [forked] = api.post(f"/sandboxes/{long_id}/fork").json()
        child = forked["sandbox"]["sandboxID"]
        assert visit(second, f"http://8000-{child}.localhost/echo").status_code == 403


def test_what_one_replica_is_told_binds_the_other(cluster):
    first, second = cluster.replicas
    box = first.create(ephemeral=True, idle_timeout=4)
    serve(box, 8000)
    link = box.ports.open(8000).preview_url
    assert visit(second, link).is_success
    process = box.start(["cat"], stdin=True)
    with second.http() as api:
        stream = f"/v1/sandboxes/{box.id}/sessions/{process.id}/events"
        with api.stream("GET", stream, headers=EVENTS) as response:
            incoming = events(response)
            assert next(incoming)["type"] == "attached"
            box.revoke_session(process.id)
            assert list(incoming)[-1] == {"type": "closed", "reason": "revoked"}

    idle = second.create(idle_timeout=2)
    eventually(lambda: idle.refresh().state == "suspended")
    # The first was held all along, through one replica, for longer than its grace.
    eventually(lambda: (datetime.now(UTC) - box.info.created_at).seconds > 3 * LEASE_SECONDS)
    assert box.run("echo here").stdout == "here\n"


def test_a_volume_follows_its_writers_between_nodes_and_is_stored_before_a_release_ends(cluster):
    api, volume = cluster.replicas[0], cluster.replicas[0].create_volume()
    first = api.create(volumes={"/data": volume})
    first.run("echo one > /data/file").check()
    home, other = cluster.node_of(first)
    cluster.s3.stop()
    with pytest.raises(UnavailableError, match="storage failed"):
        first.delete()
    assert list(volume.refresh().holders) == [first.id]
    cluster.s3.start()
    first.delete()
    api.cli("node", "drain", home.id)
    second = api.create(volumes={"/data": volume})
    second.run("echo two >> /data/file").check()
    assert second.info.node_id == other.id

    api.cli("node", "resume", home.id)  # It still has the first version.
    api.cli("node", "drain", other.id)
    eventually(lambda: second.refresh().node_id == home.id and second.info.state == "running")
    second.run("echo three >> /data/file").check()
    second.delete()
    api.cli("node", "resume", other.id)
    api.cli("node", "drain", home.id)
    assert volume.files.read_text("file") == "one\ntwo\nthree\n"
    assert volume.refresh().writes_lost_since is None
    volume.delete()
    eventually(lambda: not any(any(node.paths.volumes.iterdir()) for node in cluster.nodes))


def test_a_lost_node_s_volumes_go_back_to_a_release_or_a_snapshot_and_say_so(cluster):
    api = cluster.replicas[0]
    home, other = cluster.nodes
    api.cli("node", "drain", other.id)
    released, saved = api.create_volume("released"), api.create_volume("saved")
    released.files.write("file", "kept")
    unsaved, recovered = (api.create(volumes={"/data": each}) for each in (released, saved))
    recovered.files.write("/data/file", "kept")
    snapshot = recovered.checkpoint()
    for box in (unsaved, recovered):
        box.files.write("/data/file", "lost")
    restarted = api.create(volumes={"/data": api.create_volume("newer")})
    restarted.checkpoint()
    restarted.run("echo kept > /data/file && sync").check()
    home.jail(restarted.id).program.send(9)
    eventually(lambda: restarted.refresh().state == "failed" and not api.volumes()[-1].holders)
    restarted.boot()
    api.cli("node", "resume", other.id)
    cluster.cut_off(home)

    # Its snapshot's memory knew an older volume, so it boots.
    eventually(
        lambda: restarted.refresh().node_id == other.id and restarted.info.state == "running"
    )
    assert restarted.info.volumes["/data"].name == "newer"
    assert restarted.files.read_text("/data/file") == "kept\n"
    eventually(
        lambda: recovered.refresh().node_id == other.id and recovered.info.state == "running"
    )
    assert saved.refresh().writes_lost_since == snapshot.created_at
    assert released.refresh().writes_lost_since < released.info.writes_lost_until
    assert b"a node was lost" in api.cli("volume", "ls").stderr
    successor = api.create(volumes={"/data": released})
    assert [each.files.read_text("/data/file") for each in (successor, recovered)] == ["kept"] * 2
    successor.files.write("/data/file", "the successor's")

    cluster.reconnect(home)  # Its sandbox carries on, with a copy that is now its own.
    eventually(lambda: unsaved.refresh().state == "running")
    assert (unsaved.info.volumes["/data"].name, unsaved.files.read_text("/data/file")) == (
        None,
        "lost",
    )
    for box in (successor, unsaved, recovered, restarted):
        box.delete()
    api.cli("node", "drain", other.id)
    assert [each.files.read_text("file") for each in (released, saved)] == [
        "the successor's",
        "kept",
    ]
