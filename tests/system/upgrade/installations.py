"""A single host and a cluster, which run an earlier release until they are upgraded."""

import shutil
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager

from spacebox.host import files
from spacebox.host.checksums import folders
from tests.support.cluster.members import Backing, Node, Replica
from tests.support.cluster.services import Postgres, Seaweed
from tests.support.home import CACHE, SPACEBOX, Home

_LOOPBACK = "127.0.0.1"
# What today's code has added to the folders of the cache, and no earlier release had.
_NEWER_FILES = (folders.FILE,)


class _OfAnyRelease:
    program = SPACEBOX

    def serve(self, *args, env, program=None):
        super().serve(*args, env=env, program=self.program)

    def run_cli(self, args, **options):
        command = [*self.program, *args]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)


class _Home(_OfAnyRelease, Home):
    pass


class _Replica(_OfAnyRelease, Replica):
    pass


class _Node(_OfAnyRelease, Node):
    pass


class _Installation(ExitStack):
    """`server` has the API, and `host` the VMs that the earlier release started."""

    def __init__(self, directory, release, variables):
        super().__init__()
        self.directory, self.release, self._variables = directory, release, variables
        self.homes = []
        self.callback(files.remove_tree, directory)
        self._borrow("images", ignored=_NEWER_FILES)

    def _add(self, kind, name, program, **settings):
        self.homes.append(home := self._make(kind, name, program, **settings))
        self.callback(self._close, home)
        return home

    def upgrade(self):
        """After `stop`, which leaves the VMs running."""
        for artifacts in ("bases", "trials"):
            self._borrow(artifacts)
        for home in self.homes:
            home.program = SPACEBOX
        self.start()

    def turn_clocks_back(self, seconds, which):
        """Of the sandboxes that the SQL condition `which` chooses, while no server runs."""
        clocks = ("accessed", "commanded", "guest_active", "woke", "slept")
        changes = ", ".join(f"{name} = {name} - {seconds}" for name in clocks)
        self.server.query(f"UPDATE sandboxes SET {changes} WHERE {which}")

    def _make(self, kind, name, program, **settings):
        settings = {"cache": self.directory / "cache", "warm_pool_size": 0} | settings
        home = kind(self.directory / name, **settings)
        home.env |= self._variables
        home.program = program
        return home

    def _borrow(self, artifacts, ignored=()):
        """To save minutes of building. The cache is ours alone, so that it is upgraded too."""
        for folder in (CACHE / artifacts).glob("[!.]*"):
            if not (ours := self.directory / "cache" / artifacts / folder.name).exists():
                ignore = shutil.ignore_patterns(*ignored)
                shutil.copytree(folder, ours, ignore=ignore, copy_function=files.link_or_copy)

    def _close(self, home):
        home.close()


class SingleHost(_Installation):
    def install(self):
        # A VM of the earlier release's pool is there at the upgrade too.
        self.server = self.host = self._add(_Home, "home", self.release.program, warm_pool_size=1)
        self.start()

    def start(self):
        self.server.start()

    def stop(self):
        self.server.kill(signal.SIGTERM)

    @contextmanager
    def another_home(self, name):
        try:
            yield (home := self._make(_Home, name, SPACEBOX))
        finally:
            self._close(home)

    def database_text(self):
        return b"".join(path.read_bytes() for path in self.server.database_files())

    def _close(self, home):
        home.cli("down", "--force")
        if home.process:
            home.process.wait()
        assert "Traceback" not in home.log, home.log


class Cluster(_Installation):
    def install(self):
        postgres = self.enter_context(closing(Postgres(self.directory / "postgres"))).start()
        s3 = self.enter_context(closing(Seaweed(self.directory / "s3"))).start()
        self._backing = Backing(self.directory / "keys", postgres, s3)
        self.server = self._add(_Replica, "replica", self.release.program)
        self.server.join(self._backing, _LOOPBACK, lease_seconds=120)
        self.server.token = self.server.first_key()
        self.host = self._add_node("first", self.release.program)
        self.start()

    def start(self):
        for member in self.homes:
            member.launch()
        for member in self.homes:
            member.until_ready()

    def stop(self):
        for member in reversed(self.homes):
            member.kill(signal.SIGINT)

    def replace_node(self):
        """The new one has nothing but what it fetches from storage."""
        self._add_node("second", SPACEBOX).launch().until_ready()
        where = {"SPACE_API_URL": self.server.url, "SPACE_API_TOKEN": self.server.token}
        self.server.cli("node", "drain", "first", env=self.server.env | where)

    def database_text(self):
        """Its rows. PostgreSQL's own files and logs are out of a client's reach."""
        query = self.server.query
        tables = query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return repr([query(f'SELECT * FROM "{name}"') for (name,) in tables]).encode()

    def _add_node(self, name, program):
        return self._add(_Node, name, program).join(self._backing, _LOOPBACK, [self.server])
