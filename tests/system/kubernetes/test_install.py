"""The image and the chart, installed and used as the manual says."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import closing, suppress

import httpx
import pytest

from spacebox import Sandbox
from tests.support.cluster.services import Postgres, Seaweed, _postgres_programs, _weed
from tests.support.home import REPOSITORY, eventually
from tests.support.home import SPACEBOX as CLI
from tests.system.kubernetes.cluster import ADDRESS, NODE
from tests.system.kubernetes.images import SPACEBOX

pytestmark = pytest.mark.cluster

URL = f"http://{ADDRESS}:30080"
NODES = "--selector=app.kubernetes.io/component=node"
# It counts in its own memory, so only the same process can go on from where it was.
COUNTER = "n=0; trap 'n=$((n + 1)); echo $n > /tmp/count' USR1; touch /tmp/count; "
COUNTER += "echo $$ > /tmp/pid; sleep inf & while :; do wait; done"


class Release:
    def __init__(self, cluster, postgres, seaweed):
        self.cluster, self.token = cluster, None
        storage = seaweed.env
        secret = {
            "database-url": postgres.new_database(),
            "secret-key": secrets.token_hex(32),
            "cluster-key": secrets.token_hex(32),
            **{name: storage[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")},
        }
        literals = (f"--from-literal={name}={value}" for name, value in secret.items())
        cluster.kubectl("create", "secret", "generic", "spacebox", *literals)
        repository, tag = SPACEBOX.split(":")
        self._values = {
            "image": {"repository": repository, "tag": tag},
            "settings": {"accelerator": os.environ.get("SPACEBOX_ACCELERATOR", "auto")},
            "storage": {
                "url": f"{seaweed.new_bucket()}/a",
                "endpoint": storage["AWS_ENDPOINT_URL"],
            },
        }

    def helm(self, verb, *options):
        self.cluster.helm(
            *(verb, "spacebox", REPOSITORY / "deploy/helm/spacebox", "--wait", "--timeout=240s"),
            *("--values", REPOSITORY / "deploy/kind/values.yaml"),
            *(f"--set-json={json.dumps(self._values)}", *options),
        )

    def cli(self, *args):
        env = self.cluster.env | {"SPACE_API_URL": URL, "SPACE_API_TOKEN": self.token}
        return subprocess.check_output([*CLI, *args], env=os.environ | env, text=True)

    def nodes(self):
        return json.loads(self.cli("node", "ls", "--json"))

    def node_pods(self):
        return self.cluster.get("pods", NODES)["items"]

    def on_node(self, script):
        return self.cluster.kubectl("exec", "daemonset/spacebox-node", "--", "sh", "-ec", script)

    def report(self):
        ours = "--selector=app.kubernetes.io/name=spacebox"
        logs = ("logs", ours, "--prefix", "--tail=60", "--ignore-errors")
        return "".join(self.cluster.kubectl(*args) for args in (("events",), ("get", "pods"), logs))


@pytest.fixture(scope="module")
def release(archives, cluster):
    _postgres_programs(), _weed()  # While there is still a route to the registries.
    for archive in archives:
        cluster.load(archive)
    with (
        cluster.network.entered(),
        closing(Postgres(cluster.directory / "postgres", ADDRESS)) as postgres,
        closing(Seaweed(cluster.directory / "seaweed", ADDRESS)) as seaweed,
    ):
        release = Release(cluster, postgres.start(), seaweed.start())
        try:
            release.helm("install")
        except AssertionError as error:
            error.add_note(release.report())
            raise
        first_key = ("spacebox", "keys", "create", "--admin")
        release.token = cluster.kubectl("exec", "deploy/spacebox-api", "--", *first_key).strip()
        eventually(answers)
        yield release


def answers(url=URL):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readyz", trust_env=False).is_success


@pytest.fixture
def box(release):
    with Sandbox.create(url=URL, token=release.token) as box:
        yield box


@pytest.fixture(autouse=True)
def _report(release):
    """pytest shows this only for a test that failed."""
    yield
    print(release.report())


class Counter:
    def __init__(self, box):
        self._box, self._count = box, 0
        box.start(["bash", "-c", COUNTER])
        box.run("until [ -s /tmp/pid ]; do sleep 0.1; done", timeout=60).check()
        self.goes_on()

    def goes_on(self):
        self._count += 1
        wait = f"until grep -qx {self._count} /tmp/count; do sleep 0.1; done"
        self._box.run(f"kill -USR1 $(cat /tmp/pid) && {wait}", timeout=60).check()


def processes(release, name):
    """The pids and uids of those in the node's pod."""
    script = f"grep -slx '{name}' /proc/[0-9]*/comm | xargs -r stat -c '%n %u'"
    rows = map(str.split, release.on_node(script).splitlines())
    return {int(path.split("/")[2]): int(uid) for path, uid in rows}


def vmms(release):
    return processes(release, r"qemu-system-.*\|firecracker")


def test_a_command_runs_in_a_jailed_microvm_in_the_nodes_pod(release, box):
    assert box.run(["echo", "hi"]).stdout == "hi\n"
    assert box.run(["uname", "-r"]).stdout.strip() != release.on_node("uname -r").strip()
    assert [(node["name"], node["state"]) for node in release.nodes()] == [(NODE, "ready")]
    ((pid, uid),) = vmms(release).items()
    assert uid != 0
    assert "CapBnd:\t0000000000000000" in release.on_node(f"cat /proc/{pid}/status")
    assert f"spacebox-{box.id}" in release.on_node(f"cat /proc/{pid}/cgroup")
    assert "tap" in release.on_node(f"cat /proc/{pid}/net/dev")


def test_vms_outlive_a_crash_of_the_server_in_their_pod(release, box):
    counter, before = Counter(box), vmms(release)
    (server,) = processes(release, "spacebox")
    release.on_node(f"kill -KILL {server}")
    probe = f"http://{release.node_pods()[0]['status']['podIP']}:8080"
    eventually(lambda: answers(probe), 120)
    counter.goes_on()
    assert vmms(release) == before
    assert release.node_pods()[0]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_killed_container_reports_its_sandboxes_and_serves_again(release, box):
    (entry_point,) = processes(release, "spacebox-node")
    with suppress(AssertionError):  # The shell may die with the container.
        release.on_node(f"kill -KILL {entry_point}")
    eventually(lambda: box.refresh().state != "running", 180)
    assert box.info.state == "failed"
    assert "the VM ended" in box.info.failure_message
    eventually(lambda: [node["state"] for node in release.nodes()] == ["ready"])
    with Sandbox.create(url=URL, token=release.token) as other:
        other.run("true").check()


def test_deleting_the_nodes_pod_drains_it_and_the_sandbox_comes_back(release, box):
    counter, (pod,), (node,) = Counter(box), release.node_pods(), release.nodes()
    release.cluster.kubectl("delete", "pod", pod["metadata"]["name"], "--timeout=120s")
    eventually(lambda: box.refresh().state == "running", 180)
    counter.goes_on()
    assert release.node_pods()[0]["metadata"]["uid"] != pod["metadata"]["uid"]
    assert [each["id"] for each in release.nodes()] == [node["id"]]


def test_a_drained_sandbox_needs_nothing_of_its_machines_disk(release, box):
    counter = Counter(box)
    release.helm("upgrade", "--set=node.nodeSelector.nowhere=x")
    eventually(lambda: not release.node_pods(), 120)
    assert box.refresh().state == "suspended"
    shutil.rmtree(release.cluster.directory / "var/lib/spacebox")
    release.helm("upgrade")
    eventually(lambda: box.refresh().state == "running", 180)
    counter.goes_on()
