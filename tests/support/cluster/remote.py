"""A replica and a node that pass for a single server, so that the contract can run on them."""

import os
from functools import partial
from pathlib import Path

from tests.support.cluster.members import Backing, Node, Replica
from tests.support.cluster.services import Postgres, Seaweed
from tests.support.home import WAIT, eventually

_LOOPBACK = "127.0.0.1"


class Services:
    """One PostgreSQL and one S3 for each network namespace that asks."""

    def __init__(self, directory):
        self._directory, self._started = directory, {}

    def here(self):
        namespace = os.stat("/proc/thread-self/ns/net").st_ino
        if namespace not in self._started:
            place = self._directory / str(namespace)
            self._started[namespace] = Postgres(place / "db").start(), Seaweed(place / "s3").start()
        return self._started[namespace]

    def close(self):
        for pair in self._started.values():
            for each in pair:
                each.close()


class RemoteHome(Node):
    """Its home and its process are the node's. Its URL is the replica's."""

    def __init__(self, services, directory, **settings):
        super().__init__(directory, **settings)
        self._services = services
        self.replica = Replica(directory / "api", **{"lease_seconds": 9} | settings)

    def start(self):
        if self.url is None:
            backing = Backing(self.paths.home / "keys", *self._services.here())
            listen = self.env.get("SPACEBOX_LISTEN")
            self.replica.join(backing, _LOOPBACK, **{"listen": listen} if listen else {})
            if listen:
                self.replica.health_url = f"http://{listen.replace('0.0.0.0', _LOOPBACK)}"
            self.join(backing, _LOOPBACK, [self.replica])
            self.url, self.token = self.replica.health_url, self.replica.first_key()
            self.env |= {"SPACE_API_URL": self.url, "SPACE_API_TOKEN": self.token}
        self.replica.launch()
        self.launch()
        self.replica.until_ready()
        return self.until_ready()

    def kill(self, *number):
        self.replica.kill(*number)
        super().kill(*number)

    def database_files(self):
        """Every change is in the log, whatever has reached the tables."""
        (directory,), *_ = self.query("SHOW data_directory")
        return [path for path in Path(directory, "pg_wal").iterdir() if path.is_file()]

    def delete_all_and_check(self, *, but=()):
        with self.http() as api:
            for sandbox in (each for each in self.sandboxes() if each.id not in but):
                api.delete(f"/v1/sandboxes/{sandbox.id}", headers=WAIT)
            for snapshot in api.get("/v1/snapshots").json()["data"]:
                api.delete(f"/v1/snapshots/{snapshot['id']}")
            self.delete_volumes(api)
        for directory in (self.paths.snapshots, self.paths.volumes):  # At the node's next audit.
            eventually(partial(_is_empty, directory))
        assert {path.name for path in self.paths.sandboxes.iterdir()} <= set(but)
        self.check_no_traces(but)

    def close(self):
        super().close()
        self.replica.close()


def _is_empty(directory):
    return not any(directory.iterdir())
