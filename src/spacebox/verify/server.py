"""Runs the private server that the checks test: a real server with a home of its own."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from spacebox.client.sync import Sandbox
from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.host import programs
from spacebox.host.isolation.jail import Jail
from spacebox.model.errors import HostError
from spacebox.verify.context import wait_until
from spacebox.verify.interruptions import Interruptions

START_SECONDS = 600


class PrivateServer:
    url: str
    token: str
    process: subprocess.Popen[bytes]

    def __init__(self, paths: Paths, environment: dict[str, str], signals: Interruptions) -> None:
        self.paths = paths
        self._environment = environment
        self._signals = signals
        self._started = False
        # The runtimes and accelerators that its sandboxes have reported.
        self.runtimes: set[str] = set()

    @property
    def running(self) -> bool:
        return self._started and self.process.poll() is None

    def start(self) -> None:
        """Start the server in the caller's network namespace."""
        self.paths.make_home()
        # The server must exit with this process, even if this process is killed.
        argv = [programs.require("setpriv"), "--pdeathsig", "KILL", sys.executable, "-P"]
        with self.paths.server_log.open("ab") as log, self._signals.deferred():
            self.process = subprocess.Popen(
                [*argv, "-m", "spacebox", "serve"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._started = True
        wait_until(
            "the server listens", lambda: local.find(self.paths) or not self.running, START_SECONDS
        )
        if (found := local.find(self.paths)) is None:
            last_line = "".join(self.log.strip().splitlines()[-1:]).removeprefix("spacebox: ")
            raise HostError(f"the private server did not start: {last_line}")
        self.url, self.token = found.url, local.api_key(self.paths)

    def kill(self) -> None:
        if self._started:
            self.process.kill()
            self.process.wait()

    @property
    def log(self) -> str:
        return self.paths.server_log.read_text(errors="replace")

    @property
    def gateway(self) -> Jail | None:
        return Jail.find(self.paths.gateway)

    def jail(self, sandbox_id: str) -> Jail | None:
        return Jail.find(self.paths.sandboxes / sandbox_id)

    def database_files(self) -> list[Path]:
        return list(self.paths.home.glob(f"{self.paths.database.name}*"))

    def create(self, **options: Any) -> Sandbox:
        box = Sandbox.create(url=self.url, token=self.token, **options)
        self.runtimes.add(f"{box.info.runtime} on {box.info.accelerator}")
        return box

    def delete_all(self, *, keep: str | None) -> None:
        for info in Sandbox.list(url=self.url, token=self.token):
            if info.id != keep:
                Sandbox.connect(info.id, url=self.url, token=self.token).delete()
        for snapshot in Sandbox.list_snapshots(url=self.url, token=self.token):
            Sandbox.delete_snapshot(snapshot, url=self.url, token=self.token)
