"""A real PostgreSQL and a real S3. Each is new and stopped until `start`.

They run in the network namespace of the thread that starts them, and every other method must be
called from one that reaches `host`.
"""

import errno
import hashlib
import hmac
import json
import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psycopg

from spacebox.host import files, programs
from tests.support.home import CACHE, children, eventually


def free_ports(host, count):
    """Below those that the kernel hands out, so that no client takes one during a restart."""
    found = set()
    while len(found) < count:
        with socket.socket() as probe:
            try:
                probe.bind((host, port := random.SystemRandom().randrange(12000, 32000)))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                found.add(port)
    return sorted(found)


class _Service:
    def __init__(self, directory, host):
        self.directory, self.host = Path(directory), host
        self.directory.mkdir(parents=True, exist_ok=True)
        self.process = None

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def signal(self, number):
        """To each of its processes: SIGSTOP makes it hang, and SIGCONT ends that."""
        self.process.send_signal(number)
        for child in children(self.process.pid):
            with suppress(ProcessLookupError, AttributeError):
                os.kill(child.pid, number)

    def _launch(self, argv, ready, **options):
        assert self.process is None
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )

        def up():
            assert self.process.poll() is None, self.log[-4000:]
            return ready()

        try:
            eventually(up, 120)
        except BaseException:
            self.stop()
            raise
        return self

    def _end(self, number):
        if self.process and self.process.poll() is None:
            self.signal(signal.SIGCONT)
            self.process.send_signal(number)
            self.process.wait()
        self.process = None


class Postgres(_Service):
    def __init__(self, directory, host="127.0.0.1"):
        super().__init__(directory, host)
        self.password = secrets.token_hex(12)
        self.port = None
        self._data = None
        self._user = {"cwd": "/"}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def start(self):
        if self._data is None:
            self._create()
        settings = {"listen_addresses": self.host, "port": self.port, "unix_socket_directories": ""}
        argv = [_postgres_programs() / "postgres", "-D", self._data / "data"]
        return self._launch(
            argv + [f"--{name}={value}" for name, value in settings.items()],
            self._answers,
            **self._user,
        )

    def stop(self):
        """Immediate mode: no checkpoint, so the next start recovers as from a crash."""
        self._end(signal.SIGQUIT)

    def close(self):
        self.stop()
        if self._data:
            files.remove_tree(self._data)
            self._data = None

    def url(self, database="postgres"):
        return f"postgresql://spacebox:{self.password}@{self.host}:{self.port}/{database}"

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _create(self):
        (self.port,) = free_ports(self.host, 1)
        # Its user can't enter a folder that is root's alone, as pytest's are.
        place = self.directory.resolve()
        closed = any(not each.stat().st_mode & 0o001 for each in (place, *place.parents))
        parent = None if closed and "user" in self._user else place
        self._data = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
        (self._data / "password").write_text(self.password)
        if "user" in self._user:
            for each in (self._data, self._data / "password"):
                os.chown(each, self._user["user"], self._user["group"])
        argv = [_postgres_programs() / "initdb", "-D", self._data / "data", "--no-sync"]
        argv += ["-U", "spacebox", "--pwfile", self._data / "password", "-A", "scram-sha-256"]
        # As on most real servers, text does not sort bytewise.
        argv += ["-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        made = subprocess.run(argv, capture_output=True, text=True, **self._user)
        assert made.returncode == 0, made.stderr
        (self._data / "data/pg_hba.conf").write_text("host all all all scram-sha-256\n")

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=2):
            return True


class Seaweed(_Service):
    def __init__(self, directory, host="127.0.0.1"):
        super().__init__(directory, host)
        self._key, self._secret = secrets.token_hex(10), secrets.token_hex(20)
        self._ports = None

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{self.host}:{self._ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self._key,
            "AWS_SECRET_ACCESS_KEY": self._secret,
        }

    def start(self):
        if self._ports is None:
            parts = ("master", "volume", "filer", "s3")
            names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
            self._ports = dict(zip(names, free_ports(self.host, len(names)), strict=True))
        (data := self.directory.resolve() / "data").mkdir(exist_ok=True)
        keys = [{"accessKey": self._key, "secretKey": self._secret}]
        identity = {"name": "spacebox", "credentials": keys, "actions": ["Admin"]}
        (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = self._ports | {
            "dir": data,
            "ip": self.host,
            "ip.bind": self.host,
            "master.telemetry": "false",
            "master.peers": "none",  # So it holds no election.
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 1000,
            "volume.minFreeSpace": "100MiB",
            "filer": "true",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.iam": "false",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        argv = [_weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
        return self._launch(argv, self._stores, cwd=data, env={"HOME": str(data)})

    def stop(self):
        self._end(signal.SIGKILL)
        for name, port in (self._ports or {}).items():  # No flag moves these.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )

    def close(self):
        self.stop()
        files.remove_tree(self.directory / "data")

    def new_bucket(self):
        name = f"test-{secrets.token_hex(6)}"
        self._request("PUT", name).raise_for_status()
        return f"s3://{name}"

    def _stores(self):
        """It listens at once, but for 15 s only the first bucket of its life can keep anything."""
        with suppress(httpx.TransportError):
            for bucket in ("probe-1", "probe-2"):
                self._request("PUT", bucket)
                if not self._request("PUT", f"{bucket}/probe", b"probe").is_success:
                    return False
            return True

    def _request(self, method, path, body=b""):
        url = f"{self.env['AWS_ENDPOINT_URL']}/{path}"
        headers = _signed(method, httpx.URL(url), self._key, self._secret)
        return httpx.request(method, url, content=body, headers=headers, trust_env=False)


def _signed(method, url, key, secret):
    """AWS's Signature Version 4, since obstore can't make a bucket."""
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    payload, scope = "UNSIGNED-PAYLOAD", f"{when[:8]}/us-east-1/s3/aws4_request"
    headers = {"host": url.netloc.decode(), "x-amz-content-sha256": payload, "x-amz-date": when}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, url.path, "", *lines, "", names, payload])
    text = f"AWS4-HMAC-SHA256\n{when}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    mac = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        mac = hmac.digest(mac, part.encode(), "sha256")
    proof = f"Credential={key}/{scope}, SignedHeaders={names}, Signature={mac.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {proof}"}


def _postgres_programs():
    def found():
        return sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))

    if not found():
        programs.apt_get(["install", "--no-install-recommends", "postgresql"])
    return found()[-1].parent


def _weed():
    prefix = CACHE / "seaweedfs"
    CACHE.mkdir(parents=True, exist_ok=True)
    with files.locked(CACHE / "seaweedfs.lock"):
        if not (prefix / "bin/weed").exists():
            assert shutil.which("micromamba"), "SeaweedFS comes from conda-forge: get micromamba"
            files.remove_tree(prefix)
            channel = ["--override-channels", "-c", "conda-forge"]
            programs.run("micromamba", "create", "-y", "-q", "-p", prefix, *channel, "seaweedfs")
    return prefix / "bin/weed"
