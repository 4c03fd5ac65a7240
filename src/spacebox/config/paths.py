"""The paths of spacebox's files. The server and its local clients must agree on them."""

import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Paths:
    """`home` holds state. `cache` holds only what can be rebuilt, and homes may share it."""

    home: Path
    cache: Path

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        def choose(ours: str, xdg: str, default: str) -> Path:
            chosen = environ.get(ours) or Path(environ.get(xdg) or default) / "spacebox"
            return Path(chosen).expanduser().absolute()

        return cls(
            choose("SPACEBOX_HOME", "XDG_STATE_HOME", "~/.local/state"),
            choose("SPACEBOX_CACHE", "XDG_CACHE_HOME", "~/.cache"),
        )

    def make_home(self) -> None:
        """Create the home or make it private, unless another user owns it (a pod's volume)."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            found = self.home.stat()
            # Root also owns /tmp and /, and making either private would break the host.
            shared = found.st_mode & stat.S_ISVTX or self.home.samefile("/")
            if found.st_uid == os.geteuid() and found.st_mode & 0o077 and not shared:
                with suppress(OSError):  # It may be read-only, or on a filesystem without modes.
                    self.home.chmod(0o700)

    @property
    def settings(self) -> Path:
        return self.home / "spacebox.toml"

    @property
    def database(self) -> Path:
        return self.home / "spacebox.db"

    @property
    def api_key(self) -> Path:
        return self.home / "api-key"

    @property
    def secret_key(self) -> Path:
        return self.home / "secret-key"

    @property
    def node_id(self) -> Path:
        """Exists only on a cluster's node."""
        return self.home / "node-id"

    @property
    def gateway(self) -> Path:
        return self.home / "gateway"

    @property
    def snapshots(self) -> Path:
        return self.home / "snapshots"

    @property
    def templates(self) -> Path:
        return self.home / "templates"

    @property
    def volumes(self) -> Path:
        return self.home / "volumes"

    @property
    def build_cache(self) -> Path:
        return self.home / "build-cache"

    @property
    def bases(self) -> Path:
        return self.home / "bases"

    @property
    def pulled_images(self) -> Path:
        return self.home / "pulled/images"

    @property
    def pulled_blobs(self) -> Path:
        return self.home / "pulled/blobs"

    @property
    def builds(self) -> Path:
        """Working directories of the builds in progress."""
        return self.home / "builds"

    @property
    def pool(self) -> Path:
        return self.home / "pool"

    @property
    def sandboxes(self) -> Path:
        return self.home / "sandboxes"

    @property
    def orphans(self) -> Path:
        """Where a cluster's node keeps the sandboxes that the database does not account for."""
        return self.home / "orphans"

    @property
    def credential_usage(self) -> Path:
        """Counts of credential use, until they are moved to the audit trail."""
        return self.home / "tallies"

    @property
    def server_log(self) -> Path:
        return self.home / "server.log"

    @property
    def server_lock(self) -> Path:
        """Locked for as long as the home's server runs."""
        return self.home / "server.lock"

    @property
    def server_address(self) -> Path:
        """Holds the server's URL and pid. The server locks it while it accepts requests."""
        return self.home / "server.json"

    @property
    def start_lock(self) -> Path:
        return self.home / "start.lock"

    @property
    def down_marker(self) -> Path:
        """Tells connected clients that the server was stopped on purpose."""
        return self.home / "down"
