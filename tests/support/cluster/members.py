"""Real replicas and nodes. Each starts in the network namespace of the calling thread."""

import secrets
from contextlib import suppress

import httpx
import psycopg

from spacebox.host import files
from spacebox.host.isolation.jail import Jail
from tests.support.cluster.services import free_ports
from tests.support.home import Home, eventually


class Backing:
    """What the members of one cluster share."""

    def __init__(self, directory, postgres, s3):
        self.postgres, self.s3 = postgres, s3
        self.database_url, self.storage_url = postgres.new_database(), s3.new_bucket()
        directory.mkdir(parents=True, exist_ok=True)
        self.secret_key, self.cluster_key = directory / "secret", directory / "cluster"
        for file in (self.secret_key, self.cluster_key):
            file.write_text(secrets.token_hex(32))

    def query(self, sql, *parameters):
        with psycopg.connect(self.database_url) as connection:
            cursor = connection.execute(sql.replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []


class Member(Home):
    role = None

    def join(self, backing, host, **settings):
        self.backing, self.host = backing, host
        http, rpc = free_ports("0.0.0.0", 2)
        self.address, self.health_url = f"{host}:{rpc}", f"http://{host}:{http}"
        ours = {"listen": f"{host}:{http}", "cluster_listen": self.address} | settings
        ours |= {"storage_url": backing.storage_url, "cluster_key_file": backing.cluster_key}
        self.role_env = backing.s3.env | {f"SPACEBOX_{k.upper()}": str(v) for k, v in ours.items()}
        return self

    def launch(self):
        self.paths.home.mkdir(exist_ok=True, parents=True)
        env = {k: v for k, v in self.env.items() if not k.startswith("AWS_")} | self.role_env
        self.serve("--role", self.role, env=env)
        return self

    def answers(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.health_url}/readyz", trust_env=False).is_success

    def until_ready(self):
        eventually(self.answers, 240)
        return self

    def query(self, sql, *parameters):
        return self.backing.query(sql, *parameters)

    def close(self):
        if self.process:
            self.kill()
        assert "Traceback" not in self.log, self.log


class Replica(Member):
    role = "api"

    def join(self, backing, host, **settings):
        secret = {"database_url": backing.database_url, "secret_key_file": backing.secret_key}
        super().join(backing, host, **secret, **settings)
        self.url = self.health_url
        return self

    def first_key(self):
        env = self.env | self.role_env | {"SPACEBOX_ROLE": "api"}
        return self.cli("keys", "create", "--admin", env=env).stdout.decode().strip()


class Node(Member):
    role = "node"

    def join(self, backing, host, replicas):
        addresses = ",".join(each.address for each in replicas)
        return super().join(
            backing,
            host,
            cluster_join=addresses,
            allow_emulation=True,
            node_name=self.paths.home.name,
        )

    @property
    def id(self):
        return self.paths.node_id.read_text()

    def vms(self):
        jails = (Jail.find(place) for place in self.paths.sandboxes.glob("*"))
        return {jail.directory.name: jail.program for jail in jails if jail and jail.program}

    def close(self):
        if self.process:
            self.kill()
        self.cli("down", "--force")

        def unwatched():
            with (
                suppress(BlockingIOError),
                files.locked(self.paths.home / "fence.lock", wait=False),
            ):
                return True

        eventually(unwatched)
        assert "Traceback" not in self.log, self.log
