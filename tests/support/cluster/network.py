"""Two replicas and two nodes, each in a network namespace of its own, on one bridge."""

import os
import signal
from contextlib import ExitStack

from spacebox import Sandbox
from tests.support.cluster.members import Backing, Node, Replica
from tests.support.cluster.services import Postgres, Seaweed, _postgres_programs, _weed
from tests.support.home import WAIT, eventually, installed
from tests.support.lab.namespaces import Namespace

HUB = "10.8.0.1"
LEASE_SECONDS = 6
SETTINGS = {"lease_seconds": LEASE_SECONDS, "capacity_memory_mib": 4096}


class Cluster:
    """PostgreSQL, S3 and the tests are in the hub. Call every method from there."""

    def __init__(self, directory):
        installed("ip", "iproute2")
        _postgres_programs(), _weed()  # The hub has no route to the registries.
        self.hub, self._directory, self._places = Namespace(), directory, {}
        self.hub.ip("link add hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up")
        self._stack = ExitStack()

    def start(self):
        directory = self._directory
        self.postgres, self.s3 = Postgres(directory / "db", HUB), Seaweed(directory / "s3", HUB)
        for service in (self.postgres, self.s3):
            self._stack.callback(service.close)
            service.start()
        self.backing = Backing(directory / "keys", self.postgres, self.s3)
        self.replicas = [self._add(Replica, f"api{n}") for n in (1, 2)]
        self.nodes = [self._add(Node, f"node{n}", self.replicas) for n in (1, 2)]
        self.token = self.replicas[0].first_key()
        for replica in self.replicas:
            replica.token = self.token
            replica.env |= {"SPACE_API_URL": replica.url, "SPACE_API_TOKEN": self.token}
        self.mend()

    def close(self):
        self._stack.close()

    def mend(self):
        """Undo any fault."""
        for service in (self.postgres, self.s3):
            if service.process is None:
                service.start()
            service.signal(signal.SIGCONT)
        for member in self._places:
            self.reconnect(member)
            if member.process is None or member.process.poll() is not None:
                self.launch(member)
        for member in self._places:
            member.until_ready()
        eventually(lambda: "lost" not in [each["state"] for each in self.listed()])
        with self.replicas[0].http() as api:
            for node in self.nodes:
                api.post(f"/admin/api/v1/nodes/{node.id}:resume").raise_for_status()

    def empty(self):
        with self.replicas[0].http() as api:
            for each in self.replicas[0].sandboxes():
                api.delete(f"/v1/sandboxes/{each.id}", headers=WAIT)
            for snapshot in api.get("/v1/snapshots").json()["data"]:
                api.delete(f"/v1/snapshots/{snapshot['id']}")
            self.replicas[0].delete_volumes(api)
        eventually(lambda: not any(any(node.paths.sandboxes.iterdir()) for node in self.nodes))
        assert [each["used_memory_mib"] for each in self.listed()] == [0, 0]

    def launch(self, member):
        with self._places[member].entered():
            return member.launch()

    def cut_off(self, member):
        """Its packets vanish, and neither side is told."""
        self.hub.ip(f"link set {member.paths.home.name} nomaster")

    def reconnect(self, member):
        self.hub.ip(f"link set {member.paths.home.name} master hub up")

    def listed(self):
        with self.replicas[0].http() as api:
            return api.get("/admin/api/v1/nodes").json()["data"]

    def node_of(self, box: Sandbox):
        """Its node, and then the other."""
        its = box.refresh().node_id
        return sorted(self.nodes, key=lambda node: node.id != its)

    def _add(self, kind, name, *replicas):
        place, host = Namespace(), f"10.8.0.{len(self._places) + 2}"
        self.hub.ip(
            f"link add {name} type veth peer name wire netns /proc/{os.getpid()}/fd/{place.fd}"
        )
        place.ip(f"address add {host}/24 dev wire", "link set wire up")
        member = kind(self._directory / name, **SETTINGS).join(self.backing, host, *replicas)
        member.env = {k: v for k, v in member.env.items() if not k.lower().endswith("_proxy")}
        self._places[member] = place
        self._stack.callback(member.close)
        return member
