"""An in-memory server whose suspends each hold a thread until the home has a file `go`."""

import os
import threading

from spacebox.config.paths import Paths
from spacebox.node.storage import snapshot_format
from tests.support.home import eventually
from tests.support.in_memory import host


def main():
    seal, home = snapshot_format.seal, Paths.from_environment(os.environ).home

    def slowly(*args, **options):
        (home / f"held-{threading.get_ident()}").touch()
        eventually((home / "go").exists, 240)
        return seal(*args, **options)

    snapshot_format.seal = slowly
    host.main()
