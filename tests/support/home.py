"""Real servers for the tests, and the check that they leave nothing behind."""

import base64
import functools
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import ClassVar

import httpx

from spacebox import Sandbox, Volume
from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.host import programs
from spacebox.host.isolation import cgroups
from spacebox.host.isolation.jail import Jail
from spacebox.host.processes import ProcessId
from spacebox.verify.lab.namespaces import Namespace
from tests.support import forking

REPOSITORY = Path(__file__).parents[2]
CACHE = Paths.from_environment(os.environ).cache
SPACEBOX = [sys.executable, "-m", "spacebox"]
_MAIN = "spacebox.cli.main"
# The settings that describe this host, rather than a server on it.
HOST = re.compile(r"SPACEBOX_(RUNTIME|ACCELERATOR|FIRECRACKER\w*|DEBIAN_SUITE|\w+_TIMEOUT_SECONDS)")
_WARMING_SECONDS = 240
WAIT = {"prefer": "wait=300"}
EVENTS = {"accept": "text/event-stream"}
_FIRST_NETWORK = Namespace(of_process=os.getpid())


def eventually(condition, seconds=60):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def installed(program, package):
    if programs.find(program) is None:
        # The caller may be in a lab, which has no route to a mirror. Only root can leave it.
        with _FIRST_NETWORK.entered() if os.geteuid() == 0 else nullcontext():
            programs.apt_get(["install", "--no-install-recommends", package])
    return programs.require(program)


def environment(home, **settings):
    """Ours, without whatever points at the developer's own server."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("SPACE") or HOST.fullmatch(k)}
    settings = {"home": home, "cache": CACHE} | settings
    texts = {
        k: json.dumps(v) if isinstance(v, list | dict) else str(v) for k, v in settings.items()
    }
    return env | {f"SPACEBOX_{name.upper()}": text for name, text in texts.items()}


@functools.cache
def _public_roots():
    """What httpx trusts by default. It would read them again for each client."""
    return httpx.create_ssl_context(trust_env=False)


class Home:
    """A spacebox home, with the CLI and a server of its own."""

    # Whether those are forks, which start seconds sooner, where that makes no other difference.
    forks = False
    default_settings: ClassVar = {}

    def __init__(self, directory, **settings):
        self.paths = Paths(directory, CACHE)
        self.env = environment(directory, **self.default_settings | settings)
        self.process = None
        self.url = None

    def cli(self, *args, check=True, **options):
        result = self.run_cli(args, **{"env": self.env} | options)
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        # `doctor` gives its reasons on stdout.
        said = (result.stdout + result.stderr).decode(errors="replace")
        assert not check or result.returncode == 0, said
        return result

    def run_cli(self, args, **options):
        if self.forks and forking.can_fork(**options):
            return forking.run(_MAIN, args, **options)
        options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
        return subprocess.run([*SPACEBOX, *args], capture_output=True, **options)

    def spawn(self, *args, program=SPACEBOX, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options
        return subprocess.Popen([*program, *args], **{"env": self.env} | options)

    def serve(self, *args, env, program=None):
        """`program` is a command, or the name of a module to run in a fork."""
        program = program or (_MAIN if self.forks and forking.can_fork(env) else SPACEBOX)
        with self.paths.server_log.open("ab") as log:
            options = {"env": env, "stdout": log, "stderr": log}
            if isinstance(program, str):
                self.process = forking.Forked(program, ("serve", *args), **options)
            else:
                self.process = self.spawn("serve", *args, program=program, **options)

    def start(self, program=None):
        """A restarted server keeps its port, as an operator's would."""
        listen = self.url.removeprefix("http://") if self.url else "127.0.0.1:0"
        listen = self.env.get("SPACEBOX_LISTEN", listen)
        self.paths.home.mkdir(exist_ok=True)
        self.serve("--listen", listen, env=self.env, program=program)

        def up():
            assert self.process.poll() is None, "the server exited"
            return local.find(self.paths)

        try:
            self.url = eventually(up, 600).url
        except AssertionError as error:
            raise AssertionError(f"the server did not start; its log:\n{self.log}") from error
        self.token = local.api_key(self.paths)
        return self

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait()

    @property
    def log(self):
        return self.paths.server_log.read_text() if self.paths.server_log.exists() else ""

    def http(self, token=None):
        headers = {"authorization": f"Bearer {token or self.token}"}
        options = {"timeout": 400, "trust_env": False, "verify": _public_roots()}
        return httpx.Client(base_url=self.url, headers=headers, **options)

    def create(self, **options):
        return Sandbox.create(url=self.url, token=self.token, **options)

    def connect(self, sandbox_id):
        return Sandbox.connect(sandbox_id, url=self.url, token=self.token)

    def create_volume(self, name="data", size_mib=64):
        return Volume.create(name, size_mib=size_mib, url=self.url, token=self.token)

    def volumes(self):
        return Volume.list(url=self.url, token=self.token)

    def sandboxes(self):
        return Sandbox.list(url=self.url, token=self.token)

    def jail(self, sandbox_id):
        return Jail.find(self.paths.sandboxes / sandbox_id)

    @property
    def pooled(self):
        return [jail for place in self.paths.pool.glob("*") if (jail := Jail.find(place))]

    @property
    def gateway(self):
        return Jail.find(self.paths.gateway)

    def jailed_programs(self):
        """From the host's side: each jail writes to a file in the home. The pool's don't count."""
        pids = filter(str.isdigit, os.listdir("/proc"))
        outputs = {each for pid in pids for each in open_files(pid, ["1"])}
        outputs -= {str(place / "console.log") for place in self.paths.pool.glob("*")}
        return sum(f"{self.paths.home}/" in each and "console.log" in each for each in outputs)

    def query(self, sql, *parameters):
        with closing(sqlite3.connect(self.paths.database, timeout=30)) as database, database:
            return database.execute(sql, parameters).fetchall()

    def database_files(self):
        return list(self.paths.home.glob(f"{self.paths.database.name}*"))

    def descriptors(self):
        """How many the server has, but for clients' connections, cached bases and the pool's."""

        def count():
            if (pooled := self.settled_pool()) is None:
                return None
            ignored = _sockets(self.process.pid, "tcp")
            for program in filter(None, (jail.program for jail in pooled)):
                ignored |= _sockets(program.pid, "tcp") | _sockets(program.pid, "udp")
            kept = [each for each in open_files(self.process.pid) if each not in ignored]
            links = len(pooled)  # One to each agent.
            found = sum(not each.startswith("/memfd:memory") for each in kept) - links
            return found if self.settled_pool() == pooled else None

        return eventually(count, _WARMING_SECONDS)

    def settled_pool(self):
        """Its VMs, if the host has just those that the server offers. None while one warms."""
        ready = sum(pool["ready_slots"] for pool in self._pools())
        pooled = sorted(self.pooled, key=lambda jail: jail.directory)
        return pooled if ready == len(pooled) == len(list(self.paths.pool.glob("*"))) else None

    def _pools(self):
        with self.http() as api:
            return api.get("/admin/api/v1/warm-pools").raise_for_status().json()["data"]

    def stray_children(self):
        """The commands of the server's children that no jail on record accounts for."""
        found = children(self.process.pid)
        places = [*self.paths.sandboxes.glob("*"), *self.paths.pool.glob("*"), self.paths.gateway]
        places += self.paths.cache.glob("workbench/[!.]*")  # A pool may need a new base snapshot.
        jails = filter(None, map(Jail.find, places))
        known = {each for jail in jails for each in (jail.monitor, jail.console)}
        commands = []
        for child in set(found) - known:
            with suppress(OSError):
                commands.append(Path(f"/proc/{child.pid}/cmdline").read_bytes())
        if helpers := [each for each in commands if each.endswith(b"netns_helper.py\0")]:
            commands.remove(helpers[0])
        return commands

    def delete_all_and_check(self, *, but=()):
        """Delete sandboxes through the API, and fail if any trace of one stays on the host."""
        doomed = [info.id for info in self.sandboxes() if info.id not in but]
        jails = [jail for each in doomed if (jail := self.jail(each))]
        processes = [p for jail in jails for p in (jail.monitor, jail.console, jail.program) if p]
        with self.http() as api:
            for sandbox_id in doomed:
                api.delete(f"/v1/sandboxes/{sandbox_id}", headers=WAIT)
            for snapshot in api.get("/v1/snapshots").json()["data"]:
                api.delete(f"/v1/snapshots/{snapshot['id']}")
            self.delete_volumes(api)
        assert list(self.paths.volumes.glob("*")) == []
        assert {path.name for path in self.paths.sandboxes.iterdir()} <= set(but)
        # A fork's snapshot goes just after its last child.
        eventually(lambda: not any(self.paths.snapshots.iterdir()))
        assert not [group for jail in jails for group in jail.groups if Path(group).exists()]
        # An adopted VM's processes are init's to reap, in its own time.
        eventually(lambda: not any(process.exists() for process in processes))
        # A pooled VM that is starting or ending is not on record for a moment.
        deadline = time.monotonic() + 5
        while strays := self.stray_children():
            assert time.monotonic() < deadline, f"the server has stray children: {strays}"
            time.sleep(0.02)
        self.check_no_traces(but)

    def delete_volumes(self, api):
        for volume in self.volumes():
            api.delete(f"/v1/volumes/{volume.id}").raise_for_status()

    def check_no_traces(self, but=()):
        ever = {row[0] for row in self.query("SELECT sandbox_id FROM operations")} - set(but)
        parents = [each.parent for each in cgroups.discover().directories("any")]
        groups = [group.name for parent in parents for group in parent.glob("spacebox-sbx_*")]
        assert not [name for name in groups if name.split("-", 1)[1].rpartition("-")[0] in ever]
        assert str(self.paths.home) not in Path("/proc/self/mountinfo").read_text()

    def close(self):
        jails = [j for path in self.paths.sandboxes.glob("*") if (j := Jail.find(path))]
        jails += filter(None, [self.gateway, *self.pooled])
        self.cli("down")
        if self.process:
            self.process.wait()
        eventually(
            lambda: not any(jail.monitor.exists() or jail.console.exists() for jail in jails)
        )
        assert not [group for jail in jails for group in jail.groups if Path(group).exists()]
        assert not list(self.paths.pool.glob("*"))
        if self.paths.database.exists():
            self.check_no_traces()
        assert "Traceback" not in self.log, self.log
        if (console := self.paths.gateway / "console.log").exists():
            assert not console.read_text()


def view_for_a_plain_user():
    """A command's prefix. Python and the checkout may lie under root's private directories."""
    needed = {Path(sys.base_prefix), Path(sys.prefix), REPOSITORY}
    closed = {p for path in needed for p in (path, *path.parents) if not p.stat().st_mode & 0o001}
    view = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    view += [word for path in closed - needed for word in ("--tmpfs", path)]
    for path in sorted(needed):
        view += [word for parent in reversed(path.parents) for word in ("--dir", parent)]
        view += ["--ro-bind", path, path]
    return view


def lines(path):
    return path.read_text().splitlines()


def _sockets(pid, protocol):
    """Those of its network namespace, as `open_files` names them."""
    return {f"socket:[{row.split()[9]}]" for row in lines(Path(f"/proc/{pid}/net/{protocol}"))[1:]}


def open_files(pid, numbers=None):
    targets = []
    for number in numbers or os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return targets


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found += [ProcessId.of(int(child)) for child in (task / "children").read_text().split()]
    return found


def status(pid):
    """The fields of /proc/PID/status."""
    return {
        k: v.strip() for k, _, v in (x.partition(":") for x in lines(Path(f"/proc/{pid}/status")))
    }


def events(response):
    """Parses server-sent events, independently of the SDK. An event's id is under "_id"."""
    fields = {}
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            fields[name] = value
        elif not line and fields:
            event = json.loads(fields["data"])
            assert fields["event"] == event.get("type", event.get("event_type"))
            yield event | ({"_id": int(fields["id"])} if "id" in fields else {})
            fields = {}


def output(stream, name="stdout"):
    return b"".join(base64.b64decode(e["data_base64"]) for e in stream if e["type"] == name)


def detail(response, key):
    body = response.json()
    return {d["key"]: d["value"] for d in body.get("error", body).get("details", [])}.get(key)


def b64(data):
    return base64.b64encode(data).decode()


def act(api, box, verb):
    response = api.post(f"/v1/sandboxes/{box.id}:{verb}", headers=WAIT)
    assert response.status_code == 202
    return response.json()["operation"]
